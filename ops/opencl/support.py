"""Which ops the kernels take."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import DType
from edgepool.ops.opencl.workloads import PRIMITIVES, winograd

_FLOAT32_ONLY = (p.FloatProduct, p.Attention, p.Softmax, p.UnitLength, p.Standardise, p.Suppress)
_TAKE_FLOAT16 = (p.Elementwise, p.Reduce, p.ArgReduce, p.Scatter)


def refusal(op: p.Op) -> str | None:
    primitive = op.primitive
    if type(primitive) not in PRIMITIVES:
        return f"it has no kernel for {op.kind}"
    types = _types(op)
    if odd := [dtype for dtype in types if dtype.kind not in "fiub" or dtype.itemsize > 8]:
        return f"it has no kernels for {odd[0].name}"
    if _only_moves(primitive):
        return None
    if np.float64 in types:
        return "few GPUs compute in float64; convert the model to float32"
    first = op.inputs[0].dtype
    if _needs_float32(primitive) and first != np.float32:
        return f"its {op.kind} takes float32, not {first.name}"
    if np.float16 in types and not isinstance(primitive, _TAKE_FLOAT16):
        return f"its {op.kind} does not take float16; convert the model to float32"
    return None


def has_float16_kernel(op: p.Op) -> bool:
    """For a device with `cl_khr_fp16`. The answer is the same for one row and for many."""
    match op.primitive:
        case p.Convolution():
            return op.inputs[1].is_constant and not winograd.pays_for_many_rows(op)
        case p.MatMul():
            weights = op.inputs[1]
            return weights.is_constant and not any(
                stride and side > 1
                for side, stride in zip(weights.shape[:-2], weights.strides, strict=False)
            )
        case p.Pooling(function):
            return function in ("Max", "Average")
    return isinstance(op.primitive, p.Elementwise | p.Copy | p.Reduce | p.Softmax | p.Standardise)


def _types(op: p.Op) -> list[DType]:
    if isinstance(op.primitive, p.Elementwise):
        return op.primitive.register_types(op.inputs)
    return [x.dtype for x in (*op.inputs, op.output)]


def _only_moves(primitive: p.Primitive) -> bool:
    replaces = isinstance(primitive, p.Scatter) and primitive.function == "Replace"
    return replaces or isinstance(primitive, p.Copy | p.Gather)


def _needs_float32(primitive: p.Primitive) -> bool:
    averages = isinstance(primitive, p.Pooling) and primitive.function != "Max"
    return averages or isinstance(primitive, (*_FLOAT32_ONLY, p.Resample))
