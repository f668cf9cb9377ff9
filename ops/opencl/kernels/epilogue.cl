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

#elif defined(HALF)

#define WIDEN(x) (x)

// The sums are tested too, since an activation with bounds would hide an infinity.
INLINE VECTOR(half) results_of(Operands o, Sums sums, int channel, int lanes) {
    const LANES(float) before = {sums}, after = {ACTIVATED(sums)};
    FOR_EACH(lane, WIDTH)
        if (!isfinite(before.at[lane]) || !(fabs(after.at[lane]) <= 65504.0f)) *o.overflow = 1;
    return CONVERT(half, after.all);
}

#else

#define WIDEN(x) (x)

INLINE VECTOR(float) results_of(Operands o, Sums sums, int channel, int lanes) {
    return ACTIVATED(sums);
}

#endif

INLINE bool is_whole(int lanes) { return lanes == WIDTH && (WHOLE_VECTORS || WIDTH > 4); }

#define LOAD_LANES(name, type) \
    INLINE Sums name(global const type *first, int lanes) { \
        if (is_whole(lanes)) return CONVERT(NUMBER, LOAD(type, first)); \
        LANES(NUMBER) loaded; \
        FOR_EACH(lane, WIDTH) loaded.at[lane] = first[min(lane, lanes - 1)]; \
        return loaded.all; \
    }
LOAD_LANES(load_lanes, NUMBER)
#ifdef HALF
LOAD_LANES(load_residual, half)
#else
#define load_residual load_lanes
#endif

// A sum starts from its residual, so that this arrives from memory while the factors do.
INLINE Sums initial(Operands o, int at, int lanes) {
    return o.has_residual ? load_residual(o.residual + at, lanes) : (Sums)0;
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
