// A GEMM through local memory, STEP of the depth at a time, with WIDTH 4. While the group
// multiplies one slice of both factors, the next is on its way from global memory.

#define ITEM_ROWS (TILE_ROWS / ROWS)
#define ITEM_COLUMNS (TILE_COLUMNS / COLUMNS)
#define ITEMS (ITEM_ROWS * ITEM_COLUMNS)
// 32 neighbouring items read the fewest distinct values when they form a block of 4 by 8.
#define ABREAST (ITEM_COLUMNS < 8 ? ITEM_COLUMNS : 8)

// To fetch a slice, items lie along the rows of each factor, and take several rows each.
#define X_ITEMS (STEP / 4)
#define X_ROWS (ITEMS / X_ITEMS)
#define X_LOADS ((TILE_ROWS + X_ROWS - 1) / X_ROWS)
#define W_ITEMS (TILE_COLUMNS / 4)
#define W_LOADS ((STEP * W_ITEMS + ITEMS - 1) / ITEMS)
#define IN_X_SLICE(row) (TILE_ROWS % X_ROWS == 0 || (row) < TILE_ROWS)
#define IN_W_SLICE(index) (STEP * W_ITEMS % ITEMS == 0 || (index) < STEP * W_ITEMS)

// `x` is transposed. Its rows are a vector longer, which spreads stores over the memory's banks.
typedef struct {
    VECTOR(NUMBER) x[STEP][TILE_ROWS / 4 + 1];
    VECTOR(NUMBER) w[STEP * W_ITEMS];
} Slice;

typedef struct { VECTOR(NUMBER) x[X_LOADS], w[W_LOADS]; } Share;

// Whether entry `k` of a row is a real input, and if so where.
INLINE bool find_input(Operands o, Corner corner, int k, int *at) {
    if (!WINDOWED) {
        *at = corner.at + k;
        return WHOLE_STEPS || k < o.depth;
    }
    uint index = k;
    const int channel = split(&index, o.channels);
    const int across = split(&index, o.kernel_width) * o.dilation_x;
    const int down = index * o.dilation_y;
    *at = corner.at + tap_offset(o, down, across) + channel;
    return (k < o.depth) & is_inside(o, corner, down, across);
}

INLINE VECTOR(NUMBER) fetch_inputs(Operands o, global const INPUT *x, Corner corner, int k) {
    LANES(NUMBER) values;
    values.all = 0;
    int at;
    if (WHOLE_INPUTS) {
        if (find_input(o, corner, k, &at)) values.all = WIDEN(CONVERT(NUMBER, LOAD(INPUT, x + at)));
    } else {
        FOR_EACH(i, 4) if (find_input(o, corner, k + i, &at)) values.at[i] = WIDEN(x[at]);
    }
    return values.all;
}

INLINE Share fetch(Operands o, Tile tile, const Corner *corners, int item, int k) {
    Share share;
    FOR_EACH(i, X_LOADS)
        share.x[i] = fetch_inputs(o, o.x + tile.at.x, corners[i], k + item % X_ITEMS * 4);
    FOR_EACH(i, W_LOADS) {
        const uint index = IN_W_SLICE(item + i * ITEMS) ? item + i * ITEMS : 0;
        global const WEIGHT *weights = weights_of(o, tile, tile.column + index % W_ITEMS * 4);
        share.w[i] = CONVERT(NUMBER, LOAD(WEIGHT, weights + index / W_ITEMS * PANEL + k * PANEL));
    }
    return share;
}

INLINE void deposit(local Slice *slice, Share share, uint item) {
    FOR_EACH(i, X_LOADS) {
        const uint row = item / X_ITEMS + i * X_ROWS;
        LANES(NUMBER) x;
        x.all = share.x[i];
        if (IN_X_SLICE(row)) FOR_EACH(k, 4)
            ((local NUMBER *)slice->x[item % X_ITEMS * 4 + k])[row] = x.at[k];
    }
    FOR_EACH(i, W_LOADS) if (IN_W_SLICE(item + i * ITEMS)) slice->w[item + i * ITEMS] = share.w[i];
}

// An item's sums are blocks of 4 by 4, spread evenly over the tile.
#define ROW_OF(r) (tile.row + (item_row + (r) / 4 * ITEM_ROWS) * 4 + (r) % 4)
#define COLUMN_OF(v) (tile.column + (item_column + (v) * ITEM_COLUMNS) * 4)

// Reads an item's factors at depth `k` of a slice into one of its two sets of registers.
#define READ(set, slice, k) { \
    FOR_EACH(b, ROWS / 4) x[set][b].all = (slice)->x[k][item_row + b * ITEM_ROWS]; \
    FOR_EACH(v, VECTORS) \
        w[set][v].all = (slice)->w[(k) * W_ITEMS + item_column + v * ITEM_COLUMNS]; \
}

// Going down one column and up the next, each product shares a register with the one before.
#if ZIGZAG
#define MULTIPLY(set) FOR_EACH(c, COLUMNS) FOR_EACH(i, ROWS) { \
    const int r = c % 2 ? ROWS - 1 - i : i; \
    sums[r][c / 4].at[c % 4] += x[set][r / 4].at[r % 4] * w[set][c / 4].at[c % 4]; \
}
#else
#define MULTIPLY(set) FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS) \
    sums[r][v].all += x[set][r / 4].at[r % 4] * w[set][v].all;
#endif

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void run(PARAMETERS) {
    local Slice slices[2];
    const Operands o = OPERANDS;
    const Tile tile = find_tile(o, (uint)get_global_id(0) / ITEMS);
    const uint item = get_local_id(0) % ITEMS;
    const uint item_row = item / ABREAST % ITEM_ROWS;
    const uint item_column = item / (ABREAST * ITEM_ROWS) * ABREAST + item % ABREAST;

    Corner corners[X_LOADS];
    FOR_EACH(i, X_LOADS) find_corner(o, tile.row + item / X_ITEMS + i * X_ROWS, corners + i);
    Share share = fetch(o, tile, corners, item, 0);
    LANES(NUMBER) sums[ROWS][VECTORS], x[2][ROWS / 4], w[2][VECTORS];
    FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS)
        sums[r][v].all = begin_sums(o, tile, ROW_OF(r), COLUMN_OF(v));

#if PIPELINED
    // Factors are read a step ahead, also across the barrier. The last slice is fetched twice.
    deposit(slices, share, item);
    barrier(CLK_LOCAL_MEM_FENCE);
    READ(0, slices, 0)
    for (uint start = 0; start < o.depth; start += STEP) {
        local Slice *slice = slices + start / STEP % 2, *next = slices + (start / STEP + 1) % 2;
        share = fetch(o, tile, corners, item, start + STEP < o.depth ? start + STEP : start);
        FOR_EACH(k, STEP - 1) {
            READ((k + 1) % 2, slice, k + 1)
            MULTIPLY(k % 2)
        }
        deposit(next, share, item);
        barrier(CLK_LOCAL_MEM_FENCE);
        READ(0, next, 0)
        MULTIPLY(1)
    }
#else
    for (uint start = 0; start < o.depth; start += STEP) {
        local Slice *slice = slices + start / STEP % 2;
        deposit(slice, share, item);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (start + STEP < o.depth) share = fetch(o, tile, corners, item, start + STEP);
        FOR_EACH(k, STEP) {
            READ(0, slice, k)
            MULTIPLY(0)
        }
    }
#endif

    FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS)
        end_sums(o, tile, ROW_OF(r), COLUMN_OF(v), sums[r][v].all);
}
