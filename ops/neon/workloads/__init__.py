"""For each primitive: packing, the choice of kernels, and their arguments."""
