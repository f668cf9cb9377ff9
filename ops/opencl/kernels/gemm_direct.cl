// A GEMM microkernel in registers alone, for devices whose local memory is no faster than cache.

#define ABREAST (TILE_COLUMNS / COLUMNS)
#define TILE_ITEMS (ABREAST * TILE_ROWS / ROWS)

#if WHOLE_INPUTS
#define STEP WIDTH
#define LOAD_INPUTS(address) CONVERT(NUMBER, LOAD(INPUT, address))
#else
#define STEP 1
#define LOAD_INPUTS(address) (VECTOR(NUMBER))(*(address))
#endif

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    const uint item = get_global_id(0);
    if (item >= o.items) return;
    const Tile tile = find_tile(o, item / TILE_ITEMS);
    const int row = tile.row + item % TILE_ITEMS / ABREAST * ROWS;
    const int column = tile.column + item % ABREAST * COLUMNS;
    if (row >= o.rows || column >= o.columns) return;

    Corner corners[ROWS];
    Sums sums[ROWS][VECTORS];
    FOR_EACH(r, ROWS) {
        find_corner(o, row + r, corners + r);
        FOR_EACH(v, VECTORS) sums[r][v] = begin_sums(o, tile, row + r, column + v * WIDTH);
    }

    global const WEIGHT *weights = weights_of(o, tile, column);
    for (int tap = 0; tap < o.taps; tap++) {
        uint index = tap;
        const int across = split(&index, o.kernel_width) * o.dilation_x;
        const int down = index * o.dilation_y;
        global const INPUT *inputs[ROWS];
        FOR_EACH(r, ROWS) {
            const int at = tile.at.x + corners[r].at + tap_offset(o, down, across);
            inputs[r] = is_inside(o, corners[r], down, across) ? o.x + at : o.padding;
        }
        for (int channel = 0; channel < o.channels.value; channel += STEP) {
            LANES(NUMBER) x[ROWS];
            FOR_EACH(r, ROWS) x[r].all = WIDEN(LOAD_INPUTS(inputs[r] + channel));
            FOR_EACH(k, STEP) {
                FOR_EACH(v, VECTORS) {
                    const VECTOR(NUMBER) w = CONVERT(NUMBER, LOAD(WEIGHT, weights + v * WIDTH));
                    FOR_EACH(r, ROWS) sums[r][v] += x[r].at[k] * w;
                }
                weights += PANEL;
            }
        }
    }

#if WIDTH > 4
    // On a CPU, a loop from memory costs little, and builds far faster than many activations.
    Sums spilt[ROWS * VECTORS];
    FOR_EACH(i, ROWS * VECTORS) spilt[i] = sums[i / VECTORS][i % VECTORS];
    _Pragma("nounroll") for (int i = 0; i < ROWS * VECTORS; i++)
        end_sums(o, tile, row + i / VECTORS, column + i % VECTORS * WIDTH, spilt[i]);
#else
    FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS)
        end_sums(o, tile, row + r, column + v * WIDTH, sums[r][v]);
#endif
}
