// A work-item computes one vector of the output. `compute` is generated from the op's program.

kernel void run(PARAMETERS) {
    const Operands o = OPERANDS;
    if (get_global_id(0) >= o.items) return;
    const Offsets at = locate(o, get_global_id(0));
    STORE(OUTPUT, o.y + at.y, compute(o, at));
}
