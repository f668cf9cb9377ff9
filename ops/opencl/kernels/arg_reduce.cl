// The place of the first extreme, or of the first NaN, for lines.cl. BEATS is < or >.

typedef struct { NUMBER value; int position; } State;

INLINE State start(Operands o, int pass) { return (State){o.neutral, INT_MAX}; }

INLINE State term(Operands o, int pass, NUMBER x, int position, State first) {
    return (State){x, position};
}

INLINE State join(Operands o, int pass, State a, State b) {
    const bool b_is_earlier = b.position < a.position, b_is_nan = b.value != b.value;
    const bool b_wins = a.value != a.value
        ? b_is_nan & b_is_earlier
        : b_is_nan | (b.value BEATS a.value) | ((b.value == a.value) & b_is_earlier);
    return (State){b_wins ? b.value : a.value, b_wins ? b.position : a.position};
}

INLINE State settle(Operands o, int pass, State best) { return best; }
INLINE OUTPUT finish(Operands o, State best) { return best.position; }
