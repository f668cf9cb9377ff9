// Slides a window over each channel alone. An item computes one vector of channels at STRIP places
// below one another, and loads each input that they share once.
//
// The file before this one gives the type `Sums`, and `begin`, `load_input`, `add_tap` and `end`.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint index = get_global_id(0);
    if (index >= o.items) return;
    const int channel = split(&index, o.vectors) * WIDTH;
    const int column = split(&index, o.output_width);
    const int row = split(&index, o.strips) * STRIP;
    const int top = row * STRIDE_Y - o.before_y, left = column * o.stride_x - o.before_x;
    const int output_row_size = o.output_width.value * o.channels;
    const int output_at = (index * o.output_height.value + row) * output_row_size + column * o.channels + channel;
    const int rows = min(STRIP, (int)o.output_height.value - row);
    const uint corner = ((index * o.height + top) * o.width + left) * o.channels + channel;

    Sums sums[STRIP];
    FOR_EACH(s, STRIP) sums[s] = begin(o, channel, output_at + min(s, rows - 1) * output_row_size);
    EACH_TAP(i, (STRIP - 1) * STRIDE_Y + KERNEL_HEIGHT) {
        EACH_TAP(j, KERNEL_WIDTH) {
            const uint down = i * o.dilation_y, across = j * o.dilation_x;
            const bool is_inside = (top + down < o.height) & (left + across < o.width);
            const int at = corner + (down * o.width + across) * o.channels;
            const Sums x = load_input(o, at, is_inside);
            FOR_EACH(s, STRIP) {
                const int tap_row = i - s * STRIDE_Y;
                if (tap_row >= 0 && tap_row < KERNEL_HEIGHT)
                    sums[s] = add_tap(o, sums[s], x, (tap_row * KERNEL_WIDTH + j) * o.channels + channel);
            }
        }
    }
    FOR_EACH(s, STRIP) if (s < rows)
        end(o, sums[s], channel, output_at + s * output_row_size, top + s * STRIDE_Y, left);
}
