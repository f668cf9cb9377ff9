// The place of the first extreme, or of the first NaN, for lines.cl. BEATS is < or >.
// A state is a value's bits and its position. A narrow NUMBER is widened to the size of BITS.

typedef JOIN(BITS, 2) State;

INLINE State pair(NUMBER value, int position) { return (State)(JOIN(as_, BITS)(value), position); }
INLINE NUMBER value_of(State state) { return JOIN(as_, NUMBER)(state.x); }

INLINE State start(Operands o, int pass) { return pair(o.neutral, INT_MAX); }

INLINE State term(Operands o, int pass, NUMBER x, int position, State first) {
    return pair(x, position);
}

INLINE State join(Operands o, int pass, State a, State b) {
    const NUMBER x = value_of(a), y = value_of(b);
    const bool b_is_earlier = b.y < a.y, b_is_nan = y != y;
    const bool b_wins =
        x != x ? b_is_nan & b_is_earlier : b_is_nan | (y BEATS x) | ((y == x) & b_is_earlier);
    return b_wins ? b : a;
}

INLINE State settle(Operands o, int pass, State best) { return best; }
INLINE OUTPUT finish(Operands o, State best) { return best.y; }
