// Products of many tiny matrices, an element to an item. Neither factor is packed.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    const uint item = get_global_id(0);
    if (item >= o.items) return;
    const Offsets at = locate(o, item);
    Sums sums = initial(o, item, 1);
    for (int k = 0; k < o.depth; k++)
        sums += o.x[at.x + k] * o.weights[at.weights + k * o.depth_stride];
    store_results(o, sums, at.bias, item, 1);
}
