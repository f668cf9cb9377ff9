// Softmax, for lines.cl. The first pass finds the largest value, and the second sums exponentials.
// A state's `x` is that value or sum. Its `y` counts the exponentials that are exactly 1, which are
// kept out of the sum, or a confident logarithm would round to 0.

typedef float2 State;

INLINE State start(Operands o, int pass) { return (State)(pass ? 0 : -INFINITY, 0); }

INLINE State term(Operands o, int pass, float x, int position, State largest) {
    if (!pass) return (State)(x, 0);
    const bool is_one = LOG && x - largest.x == 0;
    return is_one ? (State)(0, 1) : (State)(exp(x - largest.x), 0);
}

INLINE State join(Operands o, int pass, State a, State b) {
    return (State)(pass ? a.x + b.x : fmax(a.x, b.x), a.y + b.y);
}

INLINE State settle(Operands o, int pass, State total) {
    if (!pass) return total;
    return (State)(LOG ? log1p(total.x + (total.y - 1)) : 1 / total.x, 0);
}

INLINE float finish(Operands o, float x, int position, State largest, State norm) {
    return LOG ? x - largest.x - norm.x : exp(x - largest.x) * norm.x;
}
