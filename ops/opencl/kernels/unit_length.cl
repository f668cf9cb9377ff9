// Division by the Euclidean length, for lines.cl.

typedef float State;

INLINE State start(Operands o, int pass) { return 0; }
INLINE State term(Operands o, int pass, float x, int position, State first) { return x * x; }
INLINE State join(Operands o, int pass, State a, State b) { return a + b; }

INLINE State settle(Operands o, int pass, State squares) {
    const float root = sqrt(squares < o.eps ? o.eps : squares);
    return root == 0 ? 0 : 1 / root;
}

INLINE float finish(Operands o, float x, int position, State factor, State last) {
    return x * factor;
}
