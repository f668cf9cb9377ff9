// How a sum of products starts and ends. Sums are of NUMBER: float, or int for quantised models.
// `channel` is that of the first lane, `at` its offset in the output, `lanes` how many are real.

typedef VECTOR(NUMBER) Sums;

#ifdef QUANTISED

#define WIDEN(x) ((x) - o.input_zero)

INLINE VECTOR(OUTPUT) results_of(Operands o, Sums sums, int channel, int lanes) {
    if (sizeof(OUTPUT) == sizeof(int)) return CONVERT(OUTPUT, sums);
    LANES(float) scales;
    FOR_EACH(lane, WIDTH) scales.at[lane] = o.scale[channel + min(lane, lanes - 1)];
    const VECTOR(float) levels = rint(CONVERT(float, sums) * scales.all) + o.output_zero;
    return CONVERT(OUTPUT, fmin(fmax(levels, o.low), o.high));
}

#else

#define WIDEN(x) (x)

INLINE VECTOR(float) results_of(Operands o, Sums sums, int channel, int lanes) {
    return ACTIVATED(sums);
}

#endif

INLINE bool is_whole(int lanes) { return lanes == WIDTH && (WHOLE_VECTORS || WIDTH > 4); }

INLINE Sums load_lanes(global const NUMBER *first, int lanes) {
    if (is_whole(lanes)) return LOAD(NUMBER, first);
    LANES(NUMBER) loaded;
    FOR_EACH(lane, WIDTH) loaded.at[lane] = first[min(lane, lanes - 1)];
    return loaded.all;
}

// A sum starts from its residual, so that this arrives from memory while the factors do.
INLINE Sums initial(Operands o, int at, int lanes) {
    return o.has_residual ? load_lanes(o.residual + at, lanes) : (Sums)0;
}

// The bias comes last, since it is often large, and would cost each addition some precision.
INLINE void store_results(Operands o, Sums sums, int channel, int at, int lanes) {
    sums += load_lanes(o.bias + channel, lanes);
    const LANES(OUTPUT) results = {results_of(o, sums, channel, lanes)};
    if (is_whole(lanes)) {
        STORE(OUTPUT, o.y + at, results.all);
    } else {
        FOR_EACH(lane, WIDTH) if (lane < lanes) o.y[at + lane] = results.at[lane];
    }
}
