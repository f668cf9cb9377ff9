// A depthwise convolution, for windows.cl. The weights are [taps, channels].

typedef Sums Channels;

INLINE Channels begin(Operands o, int at) { return initial(o, at, WIDTH); }

INLINE Channels load_input(Operands o, global const INPUT *input, bool is_inside) {
    Channels x = 0;
    if (is_inside) x = WIDEN(CONVERT(NUMBER, LOAD(INPUT, input)));
    return x;
}

INLINE Channels add_tap(Operands o, Channels sums, Channels x, int weight_at) {
    return sums + x * CONVERT(NUMBER, LOAD(WEIGHT, o.weights + weight_at));
}

INLINE void end(Operands o, Channels sums, int channel, int at, int top, int left) {
    store_results(o, sums, channel, at, WIDTH);
}
