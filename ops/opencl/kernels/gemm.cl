// A batched implicit GEMM, each [rows, depth] by [depth, columns]. A row of the first factor is
// what a window sees of an image: taps of `channels` adjacent values. No im2col matrix is stored.
// The second factor comes in panels [columns / PANEL, padded_depth, PANEL], filled up with zeros.
//
// A group of work-items computes TILE_ROWS by TILE_COLUMNS sums, and each item's microkernel
// computes ROWS by COLUMNS of them.

#define VECTORS (COLUMNS / WIDTH)

typedef struct { int row, column; Offsets at; } Tile;

// Where a window's first tap is. It may lie in the padding, so `at` is allowed to wrap.
typedef struct { int top, left; uint at; } Corner;

// Neighbouring tiles share their rows, so that those are read from memory once.
INLINE Tile find_tile(Operands o, uint index) {
    Tile tile;
    tile.column = split(&index, o.column_tiles) * TILE_COLUMNS;
    tile.row = split(&index, o.row_tiles) * TILE_ROWS;
    tile.at = locate(o, index);
    return tile;
}

// Rows past the end repeat the last, and their results are dropped.
INLINE void find_corner(Operands o, int row, Corner *corner) {
    uint index = min(row, o.rows - 1);
    const int left = WINDOWED ? split(&index, o.output_width) * o.stride_x - o.before_x : 0;
    const int top = WINDOWED ? split(&index, o.output_height) * o.stride_y - o.before_y : 0;
    corner->left = left;
    corner->top = top;
    corner->at = (WINDOWED ? (index * o.height + top) * o.width + left : index) * o.pixel_stride;
}

INLINE bool is_inside(Operands o, Corner corner, int down, int across) {
    const uint y = corner.top + down, x = corner.left + across;
    return !WINDOWED || (y < o.height) & (x < o.width);
}

INLINE uint tap_offset(Operands o, int down, int across) {
    return ((uint)down * o.width + across) * o.pixel_stride;
}

INLINE global const WEIGHT *weights_of(Operands o, Tile tile, int column) {
    column = min(column, o.padded_columns - WIDTH) & -WIDTH;
    const int panel_at = tile.at.weights + (column & -PANEL) * o.padded_depth;
    return o.weights + panel_at + (column & (PANEL - 1));
}

INLINE int lanes_from(Operands o, int column) {
    return WHOLE_VECTORS ? WIDTH : min(WIDTH, o.columns - column);
}

INLINE Sums begin_sums(Operands o, Tile tile, int row, int column) {
    row = min(row, o.rows - 1);
    column = column < o.columns ? column : 0;
    const int at = tile.at.y + row * o.y_stride + column;
    return initial(o, at, lanes_from(o, column));
}

INLINE void end_sums(Operands o, Tile tile, int row, int column, Sums sums) {
    if (row >= o.rows || column >= o.columns) return;
    const int at = tile.at.y + row * o.y_stride + column;
    store_results(o, sums, tile.at.bias + column, at, lanes_from(o, column));
}
