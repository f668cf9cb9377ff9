// Slides a window over each channel alone. An item computes one vector of channels at STRIP places
// below one another, and loads each input that they share once.
//
// The file before this one gives the vector `Channels`, `begin`, `load_input`, `add_tap` and `end`.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint image = get_global_id(0);
    if (image >= o.items) return;
    const int channel = split(&image, o.vectors) * WIDTH;
    const int column = split(&image, o.output_width);
    const int row = split(&image, o.strips) * STRIP;
    const int rows = min(STRIP, (int)o.output_height.value - row);
    const int y_step = o.output_width.value * CHANNELS;
    const int y_at = (image * o.output_height.value + row) * y_step + column * CHANNELS + channel;
    const int top = row * STRIDE_Y - o.before_y, left = column * o.stride_x - o.before_x;
    const long corner = ((long)(image * o.height) + top) * o.width + left;

    Channels sums[STRIP];
    FOR_EACH(s, STRIP) sums[s] = begin(o, y_at + min(s, rows - 1) * y_step);
    global const INPUT *inputs = o.x + corner * CHANNELS + channel;
    EACH_TAP(i, (STRIP - 1) * STRIDE_Y + KERNEL_HEIGHT) {
        EACH_TAP(j, KERNEL_WIDTH) {
            const uint y = top + (uint)i * DILATION_Y, x = left + (uint)j * DILATION_X;
            const bool is_inside = (y < o.height) & (x < o.width);
            const long across = (long)j * DILATION_X * CHANNELS;
            const Channels input = load_input(o, inputs + across, is_inside);
            FOR_EACH(s, STRIP) {
                const int tap_row = i - s * STRIDE_Y;
                const int weight_at = (tap_row * KERNEL_WIDTH + j) * CHANNELS + channel;
                if (tap_row >= 0 && tap_row < KERNEL_HEIGHT)
                    sums[s] = add_tap(o, sums[s], input, weight_at);
            }
        }
        inputs += (long)DILATION_Y * o.width * CHANNELS;
    }
    FOR_EACH(s, STRIP) if (s < rows)
        end(o, sums[s], channel, y_at + s * y_step, top + s * STRIDE_Y, left);
}
