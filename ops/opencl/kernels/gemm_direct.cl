// A GEMM microkernel in registers alone, for devices whose local memory is no faster than cache.
//
// IN_HALF multiplies halves, and adds their sums to the float ones after every RUN products, so
// that rounding does not grow with the depth. DOT multiplies bytes four at a time.

#define ABREAST (TILE_COLUMNS / COLUMNS)
#define TILE_ITEMS (ABREAST * TILE_ROWS / ROWS)

#define RUN 32

#if IN_HALF
#define FACTOR half
#define PARTS parts
#else
#define FACTOR NUMBER
#define PARTS sums
#endif

#if DOT
// A driver may list an extension and still not declare its function to OpenCL C 1.2.
// Clang defines the macro of Arm's extension for devices that lack it, so Arm's needs both.
#if defined(__opencl_c_integer_dot_product_input_4x8bit)
#define DOT4 dot
#elif defined(cl_arm_integer_dot_product_int8) && defined(LISTS_ARM_DOT)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DOT4 arm_dot
#else
#define DOT4(a, b) (a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3)
#endif
// Unsigned inputs move down by 128.
#define SHIFT ((INPUT)-1 > 0 ? 128 : 0)
#endif

#if WHOLE_INPUTS
#define STEP WIDTH
#define LOAD_INPUTS(address) CONVERT(FACTOR, LOAD(INPUT, address))
#else
#define STEP 1
#define LOAD_INPUTS(address) (VECTOR(FACTOR))(*(address))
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
#if DOT
    // A panel's row has four weights of each column, and they are not centred on the input's zero.
    weights += 3 * (column & (PANEL - 1));
    FOR_EACH(v, VECTORS) {
        const int first = column + v * WIDTH < o.columns ? column + v * WIDTH : 0;
        const Sums totals = load_lanes(o.totals + tile.at.bias + first, lanes_from(o, first));
        FOR_EACH(r, ROWS) sums[r][v] -= (o.input_zero - SHIFT) * totals;
    }
#elif IN_HALF
    VECTOR(half) parts[ROWS][VECTORS];
    FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS) parts[r][v] = 0;
    int pending = 0;
#endif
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
#if DOT
            char4 x[ROWS];
            FOR_EACH(r, ROWS) x[r] = as_char4(LOAD(uchar, inputs[r] + channel) ^ (uchar4)SHIFT);
            FOR_EACH(v, VECTORS) {
                const char16 w = *(global const char16 *)(weights + v * 16);
                FOR_EACH(r, ROWS) sums[r][v] += (int4)(
                    DOT4(x[r], w.s0123), DOT4(x[r], w.s4567),
                    DOT4(x[r], w.s89ab), DOT4(x[r], w.scdef));
            }
            weights += 4 * PANEL;
#else
            LANES(FACTOR) x[ROWS];
            FOR_EACH(r, ROWS) x[r].all = WIDEN(LOAD_INPUTS(inputs[r] + channel));
            FOR_EACH(k, STEP) {
                FOR_EACH(v, VECTORS) {
                    const VECTOR(FACTOR) w = CONVERT(FACTOR, LOAD(WEIGHT, weights + v * WIDTH));
                    FOR_EACH(r, ROWS) PARTS[r][v] += x[r].at[k] * w;
                }
                weights += PANEL;
            }
#endif
#if IN_HALF
            pending += STEP;
            if (pending % RUN == 0 || pending == o.depth) FOR_EACH(r, ROWS) FOR_EACH(v, VECTORS) {
                sums[r][v] += CONVERT(float, parts[r][v]);
                parts[r][v] = 0;
            }
#endif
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
