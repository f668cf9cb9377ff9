// Softmax, for lines.cl. The first pass finds the largest value, and the second sums.

typedef float State;

INLINE State start(Operands o, int pass) { return pass ? 0 : -INFINITY; }

INLINE State term(Operands o, int pass, float x, int position, State largest) {
    return pass ? exp(x - largest) : x;
}

INLINE State join(Operands o, int pass, State a, State b) { return pass ? a + b : fmax(a, b); }

INLINE State settle(Operands o, int pass, State total) {
    return !pass ? total : LOG ? log(total) : 1 / total;
}

INLINE float finish(Operands o, float x, int position, State largest, State norm) {
    return LOG ? x - largest - norm : exp(x - largest) * norm;
}
