"""Tensors, primitives and plans, with lowering, fusion and the rules of batching."""
