"""Which steps the kernels take."""

import numpy as np

from edgepool.ops import primitives as p
from edgepool.ops.opencl.kernels import PRIMITIVES
from edgepool.ops.tensor import DType

_FLOAT32_ONLY = (p.Product, p.Attention, p.Softmax, p.UnitLength, p.Standardise, p.Suppress)
_TAKE_FLOAT16 = (p.Elementwise, p.Reduce, p.ArgReduce, p.Scatter)


def refusal(step: p.Step) -> str | None:
    primitive = step.primitive
    if type(primitive) not in PRIMITIVES:
        return f"it has no kernel for {step.kind}"
    types = _types(step)
    if odd := [dtype for dtype in types if dtype.kind not in "fiub" or dtype.itemsize > 8]:
        return f"it has no kernels for {odd[0].name}"
    if _only_moves(primitive):
        return None
    if np.float64 in types:
        return "few GPUs compute in float64; convert the model to float32"
    first = step.inputs[0].dtype
    if _needs_float32(primitive) and first != np.float32:
        return f"its {step.kind} takes float32, not {first.name}"
    if np.float16 in types and not isinstance(primitive, _TAKE_FLOAT16):
        return f"its {step.kind} does not take float16; convert the model to float32"
    return None


def _types(step: p.Step) -> list[DType]:
    if isinstance(step.primitive, p.Elementwise):
        return step.primitive.register_types(step.inputs)
    return [x.dtype for x in (*step.inputs, step.output)]


def _only_moves(primitive: p.Primitive) -> bool:
    replaces = isinstance(primitive, p.Scatter) and primitive.function == "Replace"
    return replaces or isinstance(primitive, p.Copy | p.Gather)


def _needs_float32(primitive: p.Primitive) -> bool:
    averages = isinstance(primitive, p.Pooling) and primitive.function != "Max"
    return averages or isinstance(primitive, (*_FLOAT32_ONLY, p.Resample))
