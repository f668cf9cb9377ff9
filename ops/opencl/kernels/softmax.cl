// Softmax, for lines.cl. The first pass finds the largest value, and the second sums exponentials.
// Those that are exactly 1 are counted apart, or a confident logarithm would round to 0.

typedef struct { float value, ones; } State;

INLINE State start(Operands o, int pass) { return (State){pass ? 0 : -INFINITY, 0}; }

INLINE State term(Operands o, int pass, float x, int position, State largest) {
    if (!pass) return (State){x, 0};
    const bool is_one = LOG && x - largest.value == 0;
    return (State){is_one ? 0 : exp(x - largest.value), is_one};
}

INLINE State join(Operands o, int pass, State a, State b) {
    return (State){pass ? a.value + b.value : fmax(a.value, b.value), a.ones + b.ones};
}

INLINE State settle(Operands o, int pass, State total) {
    if (!pass) return total;
    return (State){LOG ? log1p(total.value + (total.ones - 1)) : 1 / total.value, 0};
}

INLINE float finish(Operands o, float x, int position, State largest, State norm) {
    return LOG ? x - largest.value - norm.value : exp(x - largest.value) * norm.value;
}
