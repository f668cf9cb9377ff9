// Pooling, for windows.cl. `combine` is generated: a maximum or a sum. Padding is `o.neutral`.

typedef LANES(NUMBER) Sums;

INLINE Sums begin(Operands o, int channel, int at) { return (Sums){(VECTOR(NUMBER))o.neutral}; }

INLINE Sums load_input(Operands o, int at, bool is_inside) {
    Sums x = {(VECTOR(NUMBER))o.neutral};
    if (is_inside) x.all = LOAD(NUMBER, o.x + at);
#if defined(POOL_L2) || defined(POOL_Response)
    x.all *= x.all;
#endif
    return x;
}

INLINE Sums add_tap(Operands o, Sums sums, Sums x, int weight_at) {
    FOR_EACH(lane, WIDTH) sums.at[lane] = combine(sums.at[lane], x.at[lane], 0, 0);
    return sums;
}

// How many of a window's taps lie in the rectangle of that size, given the window's corner in it.
INLINE int taps_within(Operands o, int top, int left, uint height, uint width) {
    int rows = 0, columns = 0;
    EACH_TAP(i, KERNEL_HEIGHT) rows += top + (uint)i * o.dilation_y < height;
    EACH_TAP(j, KERNEL_WIDTH) columns += left + (uint)j * o.dilation_x < width;
    return rows * columns;
}

INLINE void end(Operands o, Sums sums, int channel, int at, int top, int left) {
    const int inside = taps_within(o, top, left, o.height, o.width);
#if defined(POOL_Average) || defined(POOL_L2)
    const int padded = taps_within(o, top + o.before_y, left + o.before_x, o.padded_height, o.padded_width);
    sums.all /= (float)(COUNTS_PADDING ? padded : inside);
#endif
#if defined(POOL_L2)
    sums.all = sqrt(sums.all);
#elif defined(POOL_Response)
    sums.all = LOAD(float, o.x + at) * pow(o.k + o.alpha * sums.all, (VECTOR(float))(-o.beta));
#endif
    STORE(NUMBER, o.y + at, inside ? sums.all : (VECTOR(NUMBER))0);
}
