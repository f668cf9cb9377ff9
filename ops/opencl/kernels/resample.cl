// An item computes one element of [outer, count, inner].

#pragma OPENCL FP_CONTRACT OFF

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint outer = get_global_id(0);
    if (outer >= o.items) return;
    const int column = split(&outer, o.inner);
    const int first = split(&outer, o.count) * o.taps;
    float total = 0;
    for (int tap = first; tap < first + o.taps; tap++)
        total += o.x[(outer * o.length + o.places[tap]) * o.inner.value + column] * o.weights[tap];
    o.y[get_global_id(0)] = RESULT;
}
