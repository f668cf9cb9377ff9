// An item runs along one line of [outer, length, inner]. `combine` is generated.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint outer = get_global_id(0);
    if (outer >= o.items) return;
    const int column = split(&outer, o.inner);
    uint at = outer * o.length * o.inner.value + column;
    NUMBER total = o.y[at] = o.x[at];
    for (int i = 1; i < o.length; i++) {
        at += o.inner.value;
        total = o.y[at] = combine(total, o.x[at], 0, 0);
    }
}
