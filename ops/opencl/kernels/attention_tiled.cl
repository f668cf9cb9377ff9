// Attention as two small GEMMs through local memory, with WIDTH 4. A group takes QUERIES queries
// through the keys, KEYS at a time, and rescales its sums to the highest score so far.
//
// ABREAST items share ROWS queries. Each computes a part of their scores, and then of their sums.
// As in attention.cl, a weight that is NaN goes only into its row's total.

#define ABREAST 8
#define DOWN (QUERIES / ROWS)
#define ITEMS (DOWN * ABREAST)
#define SCORES (KEYS / ABREAST)
#define SUMS (COLUMNS / 4 / ABREAST)
// Rows are a vector longer than their contents, which spreads them over the memory's banks.
#define PITCH ((DEPTH > COLUMNS ? DEPTH : COLUMNS) / 4 + 1)
#define ROW(r) (down + (r) * DOWN)

// Copies `count` rows of `vectors` into local memory. Those past the `real` ones are zeros.
#define FETCH(tile, from, stride, real, count, vectors) \
    FOR_EACH(i, (count * vectors + ITEMS - 1) / ITEMS) { \
        const int row = (item + i * ITEMS) / (vectors), at = (item + i * ITEMS) % (vectors); \
        if (count * vectors % ITEMS == 0 || row < count) \
            tile[row][at] = row < (real) ? LOAD(float, from + row * stride + at * 4) : (float4)0; \
    }

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void run(PARAMETERS) {
    local float4 queries[QUERIES][DEPTH / 4 + 1], keys_or_values[KEYS][PITCH];
    local float4 weights[QUERIES][KEYS / 4 + 1], shares[QUERIES][ABREAST / 4];
    const Operands o = OPERANDS;
    const uint item = get_local_id(0) % ITEMS, down = item / ABREAST, across = item % ABREAST;
    uint index = (uint)get_global_id(0) / ITEMS;
    const int top = split(&index, o.query_blocks) * QUERIES;
    const Offsets at = locate(o, index);

    global const float *q = o.q + at.q + top * o.q_row_stride;
    FETCH(queries, q, o.q_row_stride, o.queries - top, QUERIES, DEPTH / 4)
    float4 sums[ROWS][SUMS];
    float highest[ROWS], totals[ROWS];
    FOR_EACH(r, ROWS) {
        FOR_EACH(s, SUMS) sums[r][s] = 0;
        highest[r] = -FLT_MAX;  // Finite, or masked keys would give infinity less infinity.
        totals[r] = 0;
    }

    for (int start = 0; start < o.keys; start += KEYS) {
        global const float *k = o.k + at.k + start * o.key_stride;
        FETCH(keys_or_values, k, o.key_stride, o.keys - start, KEYS, DEPTH / 4)
        barrier(CLK_LOCAL_MEM_FENCE);

        float scores[ROWS][SCORES];
        FOR_EACH(r, ROWS) FOR_EACH(n, SCORES) scores[r][n] = 0;
        _Pragma("unroll 4") for (int i = 0; i < DEPTH / 4; i++) {
            LANES(float) query[ROWS], key[SCORES];
            FOR_EACH(r, ROWS) query[r].all = queries[ROW(r)][i];
            FOR_EACH(n, SCORES) key[n].all = keys_or_values[across + n * ABREAST][i];
            FOR_EACH(lane, 4) FOR_EACH(r, ROWS) FOR_EACH(n, SCORES)
                scores[r][n] += query[r].at[lane] * key[n].at[lane];
        }
        FOR_EACH(r, ROWS) {
            const int query = min((int)(top + ROW(r)), o.queries - 1);
            const int mask_at = at.mask + query * o.mask_row_stride;
            float best = highest[r];
            FOR_EACH(n, SCORES) {
                const int key = start + across + n * ABREAST;
                const float mask = o.mask[mask_at + min(key, o.keys - 1) * MASK_STEP];
                scores[r][n] = key < o.keys ? scores[r][n] * o.scale + mask : -INFINITY;
                best = fmax(best, scores[r][n]);
            }
            ((local float *)shares[ROW(r)])[across] = best;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        global const float *v = o.v + at.v + start * o.value_stride;
        FETCH(keys_or_values, v, o.value_stride, o.keys - start, KEYS, COLUMNS / 4)
        FOR_EACH(r, ROWS) {
            const float4 four = fmax(shares[ROW(r)][0], shares[ROW(r)][1]);
            const float best = fmax(fmax(four.x, four.y), fmax(four.z, four.w));
            const float fading = fmax(exp(highest[r] - best), 0.0f);
            highest[r] = best;
            totals[r] *= fading;
            FOR_EACH(s, SUMS) sums[r][s] *= fading;
            FOR_EACH(n, SCORES) {
                const float weight = exp(scores[r][n] - best);
                totals[r] += weight;
                ((local float *)weights[ROW(r)])[across + n * ABREAST] = fmax(weight, 0.0f);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        _Pragma("unroll 2") for (int i = 0; i < KEYS / 4; i++) {
            LANES(float) weight[ROWS];
            FOR_EACH(r, ROWS) weight[r].all = weights[ROW(r)][i];
            FOR_EACH(lane, 4) FOR_EACH(s, SUMS) {
                const float4 value = keys_or_values[i * 4 + lane][across + s * ABREAST];
                FOR_EACH(r, ROWS) sums[r][s] += weight[r].at[lane] * value;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    FOR_EACH(r, ROWS) ((local float *)shares[ROW(r)])[across] = totals[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH(r, ROWS) if (top + ROW(r) < o.queries) {
        const float4 four = shares[ROW(r)][0] + shares[ROW(r)][1];
        const float total = four.x + four.y + four.z + four.w;
        const float share = o.clears_nan && !(total > 0) ? 0 : 1 / total;
        global float *y = o.y + at.y + (top + ROW(r)) * o.y_row_stride;
        FOR_EACH(s, SUMS) STORE(float, y + (across + s * ABREAST) * 4, sums[r][s] * share);
    }
}
