// See winograd.cl.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    const uint item = get_global_id(0);
    if (item >= o.items) return;
    const Patch patch = find_patch(o, item);
    VECTOR(float) values[36];
    FOR_EACH(i, 36) {
        int at;
        const bool is_real = find_pixel(o, patch.image, patch.top + i / 6, patch.left + i % 6, &at);
        values[i] = is_real ? LOAD(float, o.x + at + patch.channel) : 0;
    }
    FOR_EACH(column, 6) transform(values + column, 6);
    FOR_EACH(row, 6) transform(values + row * 6, 1);
    FOR_EACH(i, 36) STORE(float, o.terms + term_offset(o, item, i), values[i]);
}
