// An item sorts one line. Its row of the output is a heap of the best places so far, with the worst
// of them at the root.

INLINE bool is_below(NUMBER a, NUMBER b) { return a < b || (b != b && a == a); }

INLINE bool comes_after(Operands o, global const NUMBER *line, int a, int b) {
    const NUMBER lower = line[o.largest ? a : b], higher = line[o.largest ? b : a];
    return is_below(lower, higher) || (!is_below(higher, lower) && a > b);
}

// Puts `place` in the heap of `size`, at `hole` or below it.
INLINE void sink(
    Operands o, global const NUMBER *line, global int *heap, int size, int hole, int place
) {
    while (hole < size / 2) {
        int child = 2 * hole + 1;
        if (child + 1 < size && comes_after(o, line, heap[child + 1], heap[child])) child++;
        if (comes_after(o, line, place, heap[child])) break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = place;
}

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    if (get_global_id(0) >= o.items) return;
    global const NUMBER *line = o.x + get_global_id(0) * o.length;
    global int *heap = o.y + get_global_id(0) * o.k;
    for (int place = o.k - 1; place >= 0; place--) sink(o, line, heap, o.k, place, place);
    for (int place = o.k; place < o.length; place++)
        if (comes_after(o, line, heap[0], place)) sink(o, line, heap, o.k, 0, place);
    for (int size = o.k - 1; size > 0; size--) {
        const int last = heap[size];
        heap[size] = heap[0];
        sink(o, line, heap, size, 0, last);
    }
}
