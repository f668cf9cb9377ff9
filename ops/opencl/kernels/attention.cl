// An item computes VALUE_VECTORS vectors of one query's result. It takes KEYS keys at a time, and
// rescales its sums whenever it meets a higher score, so the scores are never stored.

#define KEYS 4

INLINE float score(Operands o, global const float *query, global const float *key) {
    LANES(float) products = {0};
    EACH_DEPTH(i) products.all += LOAD(float, query + i) * LOAD(float, key + i * KEY_STEP);
    float total = 0;
    FOR_EACH(lane, WIDTH) total += products.at[lane];
    return total * o.scale;
}

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint index = get_global_id(0);
    if (index >= o.items) return;
    const int row = split(&index, o.queries);
    const int first = split(&index, o.parts) * VALUE_VECTORS * WIDTH;
    const Offsets at = locate(o, index);
    global const float *query = o.q + at.q + row * o.q_row_stride;
    global const float *mask = o.mask + at.mask + row * o.mask_row_stride;

    VECTOR(float) sums[VALUE_VECTORS];
    FOR_EACH(i, VALUE_VECTORS) sums[i] = 0;
    // Starting from a finite number keeps a run of masked keys from giving infinity less infinity.
    float highest = -FLT_MAX, total = 0;
    for (int start = 0; start < o.keys; start += KEYS) {
        float scores[KEYS], next = highest;
        FOR_EACH(n, KEYS) {
            const int key = min(start + n, o.keys - 1);
            scores[n] = score(o, query, o.k + at.k + key * o.key_stride) + mask[key * o.mask_step];
            next = fmax(next, scores[n]);
        }
        const float fading = exp(highest - next);
        highest = next;
        total *= fading;
        FOR_EACH(i, VALUE_VECTORS) sums[i] *= fading;
        FOR_EACH(n, KEYS) if (start + n < o.keys) {
            const float weight = exp(scores[n] - highest);
            global const float *value = o.v + at.v + (start + n) * o.value_stride;
            total += weight;
            FOR_EACH(i, VALUE_VECTORS) {
                const int column = WIDTH > 1 ? first + i * WIDTH : min(first + i, o.columns - 1);
                sums[i] += weight * LOAD(float, value + column * VALUE_STEP);
            }
        }
    }
    FOR_EACH(i, VALUE_VECTORS) if (first + i * WIDTH < o.columns)
        STORE(float, o.y + at.y + row * o.y_row_stride + first + i * WIDTH, sums[i] / total);
}
