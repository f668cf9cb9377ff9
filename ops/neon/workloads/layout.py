"""Block sizes, aligned arrays and tables of offsets, for the arguments of kernels."""

import functools
from typing import Any

import numpy as np

from edgepool.ops.compiler.primitives import Window
from edgepool.ops.compiler.tensor import Array, Shape, Tensor, memoised
from edgepool.ops.neon.jit.arguments import Geometry
from edgepool.ops.neon.jit.memory import Longs
from edgepool.ops.runtime.backend import ALIGNMENT
from edgepool.ops.runtime.host import aligned_bytes


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


@memoised
def evened(total: int, most: int, multiple: int = 1) -> int:
    """A block size near `most` that leaves no small last block."""
    return min(round_up(ceil_div(total, ceil_div(total, max(most, 1))), multiple), total)


def filled(length: int, value: float = 0, dtype: Any = np.float32) -> Array:
    """An array that starts on a cache line."""
    array: Array = aligned_bytes(length * np.dtype(dtype).itemsize).view(dtype)
    array[:] = value
    return array


def padding(nbytes: int, byte: int = 0) -> Array:
    """At least `nbytes` for kernels to read, shared by all that need about as many."""
    return _padding(max(nbytes - 1, 4095).bit_length(), byte % 256)


@functools.lru_cache(maxsize=64)
def _padding(bits: int, byte: int) -> Array:
    return filled(2**bits, byte, np.uint8)


@memoised
def longs(values: Shape) -> Longs:
    return Longs(np.array(values, np.int64))


@functools.lru_cache(maxsize=64)
def offsets(shape: Shape, *strides: Shape) -> Longs:
    """For each index of `shape`, its offset under each set of strides."""
    indices = np.indices(shape).reshape(len(shape), -1 if shape else 1)
    steps = np.array(strides, np.int64).reshape(len(strides), len(shape))
    return Longs(np.ascontiguousarray(indices.T @ steps.T))


def byte_strides(tensor: Tensor) -> Shape:
    size = tensor.dtype.itemsize
    return tuple([stride * size for stride in tensor.strides])


def geometry(x: Shape, y: Shape, window: Window) -> Geometry:
    sides = *x[1:], *y[1:3]
    return Geometry._make(
        (*sides, *window.kernel, *window.strides, *window.dilations, *window.before)
    )
