// See winograd.cl.

INLINE bool is_output(Operands o, Patch patch, int i) {
    const uint y = patch.top + i / 4, x = patch.left + i % 4;
    return (y < o.output_height.value) & (x < o.output_width.value);
}

INLINE int output_offset(Operands o, Patch patch, int i) {
    const uint row = patch.image * o.output_height.value + patch.top + i / 4;
    const uint pixel = row * o.output_width.value + patch.left + i % 4;
    return pixel * o.vectors.value * WIDTH + patch.channel;
}

// The transforms spread a NaN or an infinity over the whole patch, where a convolution keeps it to
// the windows that see it. Such a patch is computed again by the definition.
INLINE void convolve_patch(Operands o, Patch patch) {
    const int panel_at = patch.channel / PANEL * o.panel_size;
    global const float *weights = o.weights + panel_at + patch.channel % PANEL;
    _Pragma("nounroll") for (int i = 0; i < 16; i++) {
        if (!is_output(o, patch, i)) continue;
        Sums sums = initial(o, output_offset(o, patch, i), WIDTH);
        _Pragma("nounroll") for (int tap = 0; tap < 9; tap++) {
            const int down = patch.top + i / 4 + tap / 3, across = patch.left + i % 4 + tap % 3;
            int at;
            const bool is_real = find_pixel(o, patch.image, down, across, &at);
            for (int c = 0; c < o.channels; c++) {
                const float x = is_real ? o.x[at + c] : 0;
                sums += x * LOAD(float, weights + (tap * o.channels + c) * PANEL);
            }
        }
        store_results(o, sums, patch.channel, output_offset(o, patch, i), WIDTH);
    }
}

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    const uint item = get_global_id(0);
    if (item >= o.items) return;
    const Patch patch = find_patch(o, item);
    VECTOR(float) values[36];
    FOR_EACH(i, 36) values[i] = LOAD(float, o.terms + term_offset(o, item, i));
    FOR_EACH(column, 6) transform(values + column, 6);
    FOR_EACH(row, 4) transform(values + row * 6, 1);

    Sums sums[16];
    LANES(float) total;
    total.all = 0;
    FOR_EACH(i, 16) {
        const int at = output_offset(o, patch, is_output(o, patch, i) ? i : 0);
        total.all += values[i / 4 * 6 + i % 4];
        sums[i] = values[i / 4 * 6 + i % 4] + initial(o, at, WIDTH);
    }
    bool is_finite = true;
    FOR_EACH(lane, WIDTH) is_finite &= fabs(total.at[lane]) < INFINITY;
    if (!is_finite) {
        convolve_patch(o, patch);
        return;
    }
    FOR_EACH(i, 16) if (is_output(o, patch, i))
        store_results(o, sums[i], patch.channel, output_offset(o, patch, i), WIDTH);
}
