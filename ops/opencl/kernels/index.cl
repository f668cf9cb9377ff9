// Turns an index that may count from the end into a place. One out of range raises the flag.

INLINE int checked_place(Operands o, long index) {
    if (index >= -o.length && index < o.length) return index < 0 ? index + o.length : index;
    atomic_or(o.fault, 1);
    return -1;
}
