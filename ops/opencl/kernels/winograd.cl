// An item transforms one vector of channels of one patch: 6 by 6 inputs, or 4 by 4 outputs.
// The transformed `terms` are [36, patches, channels].

typedef struct { int image, top, left, channel; } Patch;

INLINE Patch find_patch(Operands o, uint item) {
    Patch patch;
    patch.channel = split(&item, o.vectors) * WIDTH;
    patch.left = split(&item, o.patches_across) * 4;
    patch.top = split(&item, o.patches_down) * 4;
    patch.image = item;
    return patch;
}

INLINE int term_offset(Operands o, int item, int term) { return (term * o.items + item) * WIDTH; }

// The input at a place counted from the padding's corner.
INLINE bool find_pixel(Operands o, int image, int down, int across, int *at) {
    const uint y = down - o.before_y, x = across - o.before_x;
    *at = ((image * o.height + y) * o.width + x) * o.channels;
    return (y < o.height) & (x < o.width);
}
