"""The ways to run each primitive: OpenCL C, and the Python that gives it its sizes."""

from collections.abc import Callable
from typing import Any

from edgepool.ops.compiler import primitives as p
from edgepool.ops.opencl.driver.launch import Hardware, Variant
from edgepool.ops.opencl.workloads import (
    attention,
    convolution,
    elementwise,
    indexing,
    lines,
    matmul,
    sequences,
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
    p.Reduce: lines.reduce,
    p.ArgReduce: lines.arg_reduce,
    p.Softmax: lines.softmax,
    p.UnitLength: lines.unit_length,
    p.Standardise: lines.standardise,
    p.Gather: indexing.gather,
    p.Scatter: indexing.scatter,
    p.Resample: indexing.resample,
    p.Accumulate: sequences.accumulate,
    p.TopK: sequences.top_k,
    p.Suppress: sequences.suppress,
}
PRIMITIVES = frozenset(_VARIANTS)


def variants(op: p.Op, hardware: Hardware) -> list[Variant]:
    """The ways that fit the hardware, the most promising first."""
    found = _VARIANTS[type(op.primitive)](op.primitive, op, hardware)
    return [variant for variant in found if variant.fits(hardware)]
