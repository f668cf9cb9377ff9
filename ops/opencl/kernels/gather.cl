// An item picks one vector of [batch, outer, count, inner].

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint batch = get_global_id(0);
    if (batch >= o.items) return;
    const int column = split(&batch, o.vectors) * WIDTH;
    const int pick = split(&batch, o.count);
    const int outer = split(&batch, o.outer);
    const int place = checked_place(o, o.indices[(int)batch * o.indices_stride + pick]);
    if (place < 0) return;
    const int at = (int)batch * o.x_stride + (outer * o.length + place) * o.inner + column;
    STORE(BITS, o.y + get_global_id(0) * WIDTH, LOAD(BITS, o.x + at));
}
