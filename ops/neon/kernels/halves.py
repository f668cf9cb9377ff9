"""Converts between float32 and float16, which kernels hold as the bits of a uint16."""

from llvmlite import binding, ir
from numba import types

from edgepool.ops.neon.jit.value import Value, emit, llvm_type

for symbol in ("__extendhfsf2", "__truncsfhf2"):  # Only in Numba's own code, which never runs.
    binding.add_symbol(symbol, 1)


def from_half(bits: Value) -> Value:
    halves = emit().bitcast(bits.code, ir.VectorType(ir.HalfType(), bits.lanes))
    kind = bits.like(types.float32)
    return Value(emit().fpext(halves, llvm_type(kind)), kind)


def to_half(x: Value) -> Value:
    halves = emit().fptrunc(x.code, ir.VectorType(ir.HalfType(), x.lanes))
    kind = x.like(types.uint16)
    return Value(emit().bitcast(halves, llvm_type(kind)), kind)
