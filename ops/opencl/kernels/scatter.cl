// An item applies every update to one column of [batch, length, inner], so they stay in order.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint index = get_global_id(0);
    if (index >= o.items) return;
    const int column = split(&index, o.inner), batch = index, inner = o.inner.value;
    for (int i = 0; i < o.count; i++) {
        const int place = checked_place(o, o.indices[batch * o.indices_stride + i]);
        if (place < 0) return;
        const int at = (batch * o.length + place) * inner + column;
        o.y[at] = UPDATED(o.y[at], o.updates[batch * o.updates_stride + i * inner + column]);
    }
}
