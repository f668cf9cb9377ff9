"""The epilogue of a GEMM or convolution: requantising its sums, or applying activations."""

from typing import Any

import numpy as np
from numba import types

from edgepool.ops.neon.jit.arguments import Block, Finish
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, jit
from edgepool.ops.neon.jit.value import ROUNDER, Value, clamp, convert, element_type, reinterpret


def requantise(real: Value, low: Any, high: Any, zero: Any, element: str) -> Value:
    """Gives `round(clamp(real)) + zero` as bytes. The bounds are relative to `zero`."""
    assert np.dtype(element).itemsize == 1
    rounded = clamp(real, low, high) + ROUNDER
    return convert(reinterpret(rounded, real.like(types.int32)) + zero, element_type(element))


@jit
def activate(
    finish: Finish, out: Bytes, rows: int, width: int, stride: int, residual: int = 0
) -> None:
    """Applies the activations other than clamps, in place, while the output is in the cache.

    A sum of bytes finds its second input `residual` bytes after the output.
    """
    if stride == finish.itemsize * width:
        rows, width = 1, rows * width
    for index in range(finish.length):
        activation = finish.activations[index]
        constants = finish.constants + activation.z
        for row in range(rows):
            x = out + row * stride
            call(
                activation.code,
                Block(x, x, x + residual, constants, width, activation.a, activation.b, 0),
            )
