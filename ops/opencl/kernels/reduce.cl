// A sum, mean, product or extreme, for lines.cl. `combine` and `narrow` are generated.

typedef NUMBER State;

INLINE State start(Operands o, int pass) { return o.neutral; }
INLINE State term(Operands o, int pass, NUMBER x, int position, State first) { return x; }
INLINE State join(Operands o, int pass, State a, State b) { return combine(a, b, 0, 0); }
INLINE State settle(Operands o, int pass, State total) { return total / o.divisor; }
INLINE OUTPUT finish(Operands o, State total) { return STORED(narrow(total, 0, 0)); }
