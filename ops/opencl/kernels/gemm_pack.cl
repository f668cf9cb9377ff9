// Packs a second factor that comes at run time into the panels of gemm.cl, an element to an item.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    if (get_global_id(0) >= o.items) return;
    uint index = get_global_id(0) / PANEL;
    const int k = split(&index, o.padded_depth);
    const int column = split(&index, o.panels) * PANEL + get_global_id(0) % PANEL;
    const bool is_real = k < o.depth && column < o.columns;
    o.y[get_global_id(0)] =
        is_real ? o.x[locate(o, index).x + k * o.depth_stride + column * o.column_stride] : 0;
}
