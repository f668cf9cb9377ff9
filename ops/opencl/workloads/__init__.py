"""The ways to run each primitive, as launches of the kernels. Planning them needs no driver."""

from collections.abc import Callable
from typing import Any

from edgepool.ops.compiler import primitives as p
from edgepool.ops.opencl.codegen.launch import Hardware, Variant
from edgepool.ops.opencl.workloads import (
    attention,
    convolution,
    elementwise,
    indexing,
    matmul,
    reductions,
    sequential,
    windows,
)

_VARIANTS: dict[type[p.Primitive], Callable[[Any, p.Op, Hardware], list[Variant]]] = {
    p.Elementwise: elementwise.elementwise,
    p.Copy: elementwise.copy,
    p.Convolution: convolution.convolution,
    p.IntegerConvolution: convolution.convolution,
    p.MatMul: matmul.matmul,
    p.Attention: attention.attention,
    p.Pooling: windows.pooling,
    p.Reduce: reductions.reduce,
    p.ArgReduce: reductions.arg_reduce,
    p.Softmax: reductions.softmax,
    p.UnitLength: reductions.unit_length,
    p.Standardise: reductions.standardise,
    p.Gather: indexing.gather,
    p.Scatter: indexing.scatter,
    p.Resample: indexing.resample,
    p.Accumulate: sequential.accumulate,
    p.TopK: sequential.top_k,
    p.Suppress: sequential.suppress,
}
PRIMITIVES = frozenset(_VARIANTS)


def variants(op: p.Op, hardware: Hardware) -> list[Variant]:
    """The ways that fit the hardware, the most promising first."""
    found = _VARIANTS[type(op.primitive)](op.primitive, op, hardware)
    return [variant for variant in found if variant.fits(hardware)]
