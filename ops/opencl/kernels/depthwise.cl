// A depthwise convolution, for windows.cl. The weights are [taps, channels].

INLINE Sums begin(Operands o, int at) { return initial(o, at, WIDTH); }

INLINE Sums load_input(Operands o, global const INPUT *input, bool is_inside) {
    Sums x = {0};
    if (is_inside) x.all = WIDEN(CONVERT(NUMBER, LOAD(INPUT, input)));
    return x;
}

INLINE Sums add_tap(Operands o, Sums sums, Sums x, int weight_at) {
    sums.all += x.all * CONVERT(NUMBER, LOAD(WEIGHT, o.weights + weight_at));
    return sums;
}

INLINE void end(Operands o, Sums sums, int channel, int at, int top, int left) {
    store_results(o, sums, channel, at, WIDTH);
}
