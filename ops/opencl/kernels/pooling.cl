// Pooling, for windows.cl. `combine` is generated: a maximum or a sum. Padding is `o.neutral`.

typedef LANES(INPUT) Sums;

INLINE Sums begin(Operands o, int at) { return (Sums){(VECTOR(INPUT))o.neutral}; }

INLINE Sums load_input(Operands o, global const INPUT *input, bool is_inside) {
    Sums x = {(VECTOR(INPUT))o.neutral};
    if (is_inside) x.all = LOAD(INPUT, input);
#if defined(POOL_L2) || defined(POOL_Response)
    x.all *= x.all;
#endif
    return x;
}

INLINE Sums add_tap(Operands o, Sums sums, Sums x, int weight_at) {
    FOR_EACH(lane, WIDTH) sums.at[lane] = combine(sums.at[lane], x.at[lane], 0, 0);
    return sums;
}

// How many of a window's taps along one axis lie from 0 up to `side`.
INLINE int taps_within(int first, int taps, uint dilation, uint side) {
    int count = 0;
    EACH_TAP(i, taps) count += first + i * dilation < side;
    return count;
}

// One over a count of taps. An unrolled window picks it from constants, which beats dividing.
INLINE float share(int count, int taps) {
    if (!IS_UNROLLED) return 1.0f / count;
    float found = 0;
    EACH_TAP(i, taps) found = count == i + 1 ? 1.0f / (i + 1) : found;
    return found;
}

INLINE void end(Operands o, Sums sums, int channel, int at, int top, int left) {
    int rows = taps_within(top, KERNEL_HEIGHT, DILATION_Y, o.height);
    int columns = taps_within(left, KERNEL_WIDTH, DILATION_X, o.width);
    const bool sees_input = rows && columns;
#if defined(POOL_Average) || defined(POOL_L2)
    if (COUNTS_PADDING) {
        rows = taps_within(top + o.before_y, KERNEL_HEIGHT, DILATION_Y, o.padded_height);
        columns = taps_within(left + o.before_x, KERNEL_WIDTH, DILATION_X, o.padded_width);
    }
    sums.all *= share(rows, KERNEL_HEIGHT) * share(columns, KERNEL_WIDTH);
#endif
#if defined(POOL_L2)
    sums.all = sqrt(sums.all);
#elif defined(POOL_Response)
    sums.all = LOAD(float, o.x + at) * pow(o.k + o.alpha * sums.all, (VECTOR(float))(-o.beta));
#endif
    STORE(INPUT, o.y + at, sees_input ? sums.all : (VECTOR(INPUT))0);
}
