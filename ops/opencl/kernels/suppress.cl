// An item serves one class of one image. It lists the boxes that score enough, then keeps the best
// and strikes off what that overlaps, until none is left. A box is (low y, low x, high y, high x).

#pragma OPENCL FP_CONTRACT OFF

INLINE float area(float2 sides) { return sides.x * sides.y; }

INLINE bool overlaps(Operands o, float4 a, float4 b) {
    const float shared = area(fmax(fmin(a.hi, b.hi) - fmax(a.lo, b.lo), 0));
    return shared > 0 && shared / (area(a.hi - a.lo) + area(b.hi - b.lo) - shared) > o.overlap;
}

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    uint image = get_global_id(0);
    if (image >= o.items) return;
    const int label = split(&image, o.classes);
    global const float *boxes = o.boxes + (int)image * o.boxes_stride;
    global const float *scores = o.scores + (int)image * o.scores_stride + label * o.count;
    global int *candidates = o.candidates + get_global_id(0) * o.count;
    global int *kept = o.y + get_global_id(0) * o.limit;

    int left = 0;
    for (int box = 0; box < o.count; box++)
        if (scores[box] > o.threshold) candidates[left++] = box;
    for (int place = 0; place < o.limit; place++) {
        int best = left ? candidates[0] : -1;
        for (int i = 1; i < left; i++)
            if (scores[candidates[i]] > scores[best]) best = candidates[i];
        kept[place] = best;
        const int before = left;
        left = 0;
        for (int i = 0; i < before; i++) {
            const int box = candidates[i];
            if (box != best && !overlaps(o, vload4(box, boxes), vload4(best, boxes)))
                candidates[left++] = box;
        }
    }
}
