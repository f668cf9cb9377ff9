// How a sum of products starts and ends. Sums are of NUMBER: float, or int for quantised models.
// `channel` is that of the first lane, `at` its offset in the output, and `lanes` how many are real.

typedef LANES(NUMBER) Sums;

#ifdef QUANTISED

#define WIDEN(x) ((x) - o.input_zero)

INLINE VECTOR(OUTPUT) results_of(Operands o, Sums sums, int channel, int lanes) {
    if (sizeof(OUTPUT) == sizeof(int)) return CONVERT(OUTPUT, sums.all);
    LANES(float) scales;
    FOR_EACH(lane, WIDTH) scales.at[lane] = o.scale[channel + min(lane, lanes - 1)];
    const VECTOR(float) steps = rint(CONVERT(float, sums.all) * scales.all) + o.output_zero;
    return CONVERT(OUTPUT, fmin(fmax(steps, o.low), o.high));
}

#else

#define WIDEN(x) (x)

INLINE VECTOR(float) results_of(Operands o, Sums sums, int channel, int lanes) {
    return ACTIVATED(sums.all);
}

#endif

// A sum starts from its bias and residual, so that they arrive while the factors do.
INLINE Sums initial(Operands o, int channel, int at, int lanes) {
    Sums sums;
    if (lanes == WIDTH && (WHOLE_VECTORS || WIDTH > 4)) {
        sums.all = LOAD(NUMBER, o.bias + channel);
        if (o.has_residual) sums.all += LOAD(NUMBER, o.residual + at);
    } else {
        FOR_EACH(lane, WIDTH) {
            const int real = min(lane, lanes - 1);
            sums.at[lane] = o.bias[channel + real] + (o.has_residual ? o.residual[at + real] : 0);
        }
    }
    return sums;
}

INLINE void store_results(Operands o, Sums sums, int channel, int at, int lanes) {
    const LANES(OUTPUT) results = {results_of(o, sums, channel, lanes)};
    if (lanes == WIDTH && (WHOLE_VECTORS || WIDTH > 4)) {
        STORE(OUTPUT, o.y + at, results.all);
    } else {
        FOR_EACH(lane, WIDTH) if (lane < lanes) o.y[at + lane] = results.at[lane];
    }
}
