// An item computes VALUE_VECTORS vectors of the results of QUERIES queries, which share its loads.
// It takes KEYS keys at a time, and rescales its sums to the highest score so far, so the scores
// are never stored. A weight that is NaN goes into its row's total, and `fmax` keeps it out of the
// sums, so that `clears_nan` can give the row weights of zero.

#define KEYS 4

typedef struct {
    global const float *query, *mask;
    VECTOR(float) sums[VALUE_VECTORS];
    float highest, total, weights[KEYS];
} Row;

INLINE void score_key(Operands o, Row *rows, global const float *keys, int key, int n) {
    LANES(float) products[QUERIES];
    FOR_EACH(r, QUERIES) products[r].all = 0;
    EACH_DEPTH(i) {
        const VECTOR(float) k = LOAD(float, keys + key * o.key_stride + i * KEY_STEP);
        FOR_EACH(r, QUERIES) products[r].all += LOAD(float, rows[r].query + i) * k;
    }
    FOR_EACH(r, QUERIES) {
        float total = products[r].at[0];
        FOR_EACH(lane, WIDTH - 1) total += products[r].at[lane + 1];
        rows[r].weights[n] = total * o.scale + rows[r].mask[key * o.mask_step];
    }
}

// Turns the latest scores into weights.
INLINE void weigh(Row *row) {
    const float before = row->highest;
    FOR_EACH(n, KEYS) row->highest = fmax(row->highest, row->weights[n]);
    const float fading = fmax(exp(before - row->highest), 0.0f);
    row->total *= fading;
    FOR_EACH(i, VALUE_VECTORS) row->sums[i] *= fading;
    vstore4(exp(vload4(0, row->weights) - row->highest), 0, row->weights);
}

INLINE void add_value(Operands o, Row *rows, global const float *value, int first, int n) {
    FOR_EACH(r, QUERIES) {
        rows[r].total += rows[r].weights[n];
        rows[r].weights[n] = fmax(rows[r].weights[n], 0.0f);
    }
    FOR_EACH(i, VALUE_VECTORS) {
        const int column = WIDTH > 1 ? first + i * WIDTH : min(first + i, o.columns - 1);
        const VECTOR(float) v = LOAD(float, value + column * VALUE_STEP);
        FOR_EACH(r, QUERIES) rows[r].sums[i] += rows[r].weights[n] * v;
    }
}

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint index = get_global_id(0);
    if (index >= o.items) return;
    const int top = split(&index, o.query_blocks) * QUERIES;
    const int first = split(&index, o.parts) * VALUE_VECTORS * WIDTH;
    const Offsets at = locate(o, index);

    Row rows[QUERIES];
    FOR_EACH(r, QUERIES) {
        const int query = min(top + r, o.queries - 1);
        rows[r].query = o.q + at.q + query * o.q_row_stride;
        rows[r].mask = o.mask + at.mask + query * o.mask_row_stride;
        FOR_EACH(i, VALUE_VECTORS) rows[r].sums[i] = 0;
        rows[r].highest = -FLT_MAX;  // Finite, or masked keys would give infinity less infinity.
        rows[r].total = 0;
    }
    for (int start = 0; start < o.keys; start += KEYS) {
        FOR_EACH(n, KEYS) score_key(o, rows, o.k + at.k, min(start + n, o.keys - 1), n);
        FOR_EACH(r, QUERIES) weigh(rows + r);
        FOR_EACH(n, KEYS) if (start + n < o.keys)
            add_value(o, rows, o.v + at.v + (start + n) * o.value_stride, first, n);
    }
    FOR_EACH(r, QUERIES) FOR_EACH(i, VALUE_VECTORS) {
        const int column = first + i * WIDTH, y_at = at.y + (top + r) * o.y_row_stride + column;
        const float share = o.clears_nan && !(rows[r].total > 0) ? 0 : 1 / rows[r].total;
        if (top + r < o.queries && column < o.columns)
            STORE(float, o.y + y_at, rows[r].sums[i] * share);
    }
}
