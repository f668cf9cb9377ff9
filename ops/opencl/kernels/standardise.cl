// Layer normalisation, for lines.cl. The first pass finds the mean, and the second the variance.

typedef float State;

INLINE State start(Operands o, int pass) { return 0; }

INLINE State term(Operands o, int pass, float x, int position, State mean) {
    return pass ? (x - mean) * (x - mean) : x;
}

INLINE State join(Operands o, int pass, State a, State b) { return a + b; }

INLINE State settle(Operands o, int pass, State total) {
    return pass ? 1 / sqrt(total / o.length + o.eps) : total / o.length;
}

INLINE float finish(Operands o, float x, int position, State mean, State factor) {
    return (x - mean) * factor * o.scale[position] + o.shift[position];
}
