"""What a product does to each block of its output before that leaves the cache."""

import math
from collections.abc import Sequence

import numpy as np

from edgepool.ops.compiler.primitives import Function, IntegerConvolution, Op
from edgepool.ops.compiler.tensor import FLOAT32, DType, type_name
from edgepool.ops.neon.jit.arguments import Finish, Operation
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes


def finish(functions: Sequence[Function], dtype: DType = FLOAT32) -> Finish:
    """The epilogue for some activations. Leading clamps merge into one, applied in registers."""
    low, high, rest = -math.inf, math.inf, list(functions)
    while rest and rest[0].name in ("ReLu", "BoundedReLu"):
        first = rest.pop(0)
        floor, ceiling = (0.0, math.inf) if first.name == "ReLu" else (first.b, first.a)
        low, high = (min(max(bound, floor), ceiling) for bound in (low, high))
    name = type_name(dtype)
    operations = [
        Operation(kernel("elementwise.formula", f.name, name, name), 0, 0, 0, 0, f.a, f.b)
        for f in rest
    ]
    return Finish(low, high, 0, operations, len(operations), dtype.itemsize)


def integer_finish(op: Op) -> tuple[Finish, str]:
    """The epilogue of a convolution, and the type that its kernel stores before any pass."""
    primitive = op.primitive
    assert isinstance(primitive, IntegerConvolution)
    passes, zero = getattr(primitive, "passes", ()), primitive.output_zero
    operations, constants = [], b""
    for one in passes:
        operations.append(Operation(one.code, 0, 0, 0, len(constants), 0, 0))
        constants += one.constants
    bounds, held = (primitive.low - zero, primitive.high - zero), np.frombuffer(constants, np.uint8)
    size = op.output.dtype.itemsize
    ending = Finish(*bounds, zero, operations, len(passes), size, Bytes(held))
    return ending, passes[0].types[0] if passes else type_name(op.output.dtype)
