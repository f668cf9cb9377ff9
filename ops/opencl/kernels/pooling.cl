// Pooling, for windows.cl. `combine` is generated: a maximum or a sum. Padding is `o.neutral`.

typedef VECTOR(NUMBER) Channels;

INLINE Channels begin(Operands o, int at) { return (Channels)o.neutral; }

INLINE Channels load_input(Operands o, global const INPUT *input, bool is_inside) {
    Channels x = (Channels)o.neutral;
    if (is_inside) x = CONVERT(NUMBER, LOAD(INPUT, input));
#if defined(POOL_L2) || defined(POOL_Response)
    x *= x;
#endif
    return x;
}

INLINE Channels add_tap(Operands o, Channels sums, Channels x, int weight_at) {
    LANES(NUMBER) a, b, result;
    a.all = sums;
    b.all = x;
    FOR_EACH(lane, WIDTH) result.at[lane] = combine(a.at[lane], b.at[lane], 0, 0);
    return result.all;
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

INLINE void end(Operands o, Channels sums, int channel, int at, int top, int left) {
    int rows = taps_within(top, KERNEL_HEIGHT, DILATION_Y, o.height);
    int columns = taps_within(left, KERNEL_WIDTH, DILATION_X, o.width);
    const bool sees_input = rows && columns;
#if defined(POOL_Average) || defined(POOL_L2)
    if (COUNTS_PADDING) {
        rows = taps_within(top + o.before_y, KERNEL_HEIGHT, DILATION_Y, o.padded_height);
        columns = taps_within(left + o.before_x, KERNEL_WIDTH, DILATION_X, o.padded_width);
    }
    sums *= share(rows, KERNEL_HEIGHT) * share(columns, KERNEL_WIDTH);
#endif
#if defined(POOL_L2)
    sums = sqrt(sums);
#elif defined(POOL_Response)
    sums = LOAD(float, o.x + at) * pow(o.k + o.alpha * sums, (VECTOR(float))(-o.beta));
#endif
    STORE(INPUT, o.y + at, CONVERT(INPUT, sees_input ? sums : (Channels)0));
}
