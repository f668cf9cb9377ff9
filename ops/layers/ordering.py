"""Layers whose result depends on the order of the elements along an axis."""

import math
from typing import Literal

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor, dense_strides
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, counting, layer
from edgepool.ops.layers.indexing import put, take
from edgepool.ops.layers.movement import framed


def top(lowering: Lowering, x: Tensor, k: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` extremes along the last axis in order, and their int32 places."""
    *others, length = x.shape
    if not 0 <= k <= length:
        raise ShapeError(f"{describe(x)} has no {k} elements to pick")
    rows = lowering.dense(x).viewed((math.prod(others), length))
    places = lowering.emit(primitives.TopK(largest), [rows], (rows.shape[0], k), np.int32)
    values = take(lowering, rows, places, 1, 1)
    return values.viewed((*others, k)), places.viewed((*others, k))


@layer
class TopK(Layer):
    """Values and indices, best first. Equal values keep their order."""

    axis: int = -1
    largest: bool = True
    dtype: Literal["int32", "int64"] = "int64"

    def lower(self, lowering: Lowering, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        values, places = top(lowering, x.moved(self.axis, -1), lowering.integer(k), self.largest)
        return values.moved(-1, self.axis), lowering.cast(places, self.dtype).moved(-1, self.axis)


@layer
class Cumulative(Layer):
    """A running sum or product. With `exclusive`, an element's own value is left out."""

    function: Literal["Sum", "Product"] = "Sum"
    exclusive: bool = False
    reverse: bool = False

    def lower(self, lowering: Lowering, x: Tensor, along: Tensor) -> Tensor:
        axis = x.axis(lowering.integer(along))
        if x.dtype.kind == "b":
            raise ShapeError(f"it takes numbers, not {describe(x)}")
        length = x.shape[axis]
        order = (length - 1, length, -1) if self.reverse else (0, length, 1)
        x = x.part(axis, *order)
        if self.exclusive and x.size:
            neutral = Tensor.of(self.function == "Product", x.dtype)
            x = framed(lowering, x.part(axis, 0, length - 1), {axis: (1, 0)}, neutral)
        running = primitives.Accumulate(self.function)
        y = lowering.along(x, [axis], lambda x: lowering.emit(running, [x], x.shape))
        return y.part(axis, *order)


@layer
class NonZero(Layer):
    """The flat places [size, 1] of the elements that are not zero, and how many of them count."""

    def lower(self, lowering: Lowering, x: Tensor) -> tuple[Tensor, Tensor]:
        size = x.size
        if not size:
            return Tensor.new(np.int32, (0, 1)), Tensor.of([0], np.int64)
        chosen = lowering.reshape(lowering.cast(x, bool), (1, size))
        ranks = Cumulative().lower(lowering, lowering.cast(chosen, np.int32), Tensor.of(1))
        # Each chosen element goes to its rank, counted from 1. All others go to the spare place 0.
        targets = lowering.apply("Where", chosen, ranks, 0)
        places = counting(size, np.int32).viewed((1, size, 1))
        zeros = Tensor.of(0, np.int32).broadcast((1, size + 1, 1))
        packed = put(lowering, zeros, targets, places, "Replace")
        flat = packed.viewed((size + 1, 1)).part(0, 1, size)
        count = ranks.viewed((size,)).part(0, size - 1, 1)
        return flat, lowering.cast(count, np.int64)


@layer
class Unravel(Layer):
    """Places [count, 1] in a flattened tensor, as its int64 indices [count, rank]."""

    def lower(self, lowering: Lowering, flat: Tensor, shape: Tensor) -> Tensor:
        sides = lowering.integers(shape)
        strides = Tensor.of(dense_strides(tuple(sides)), flat.dtype)
        index = lowering.apply(
            "Fmod", lowering.apply("Div", flat, strides), Tensor.of(sides, flat.dtype)
        )
        return lowering.cast(index, np.int64)


@layer
class ReverseSequence(Layer):
    """Reverses the first `lengths[i]` entries along `time_axis`, for each `i` on `batch_axis`."""

    batch_axis: int
    time_axis: int

    def lower(self, lowering: Lowering, x: Tensor, lengths: Tensor) -> Tensor:
        batch, time = x.axis(self.batch_axis), x.axis(self.time_axis)
        if batch == time or lengths.shape != (x.shape[batch],):
            raise ShapeError(f"{describe(lengths)} are not the lengths of {describe(x)}")
        order = (batch, time, *(axis for axis in range(x.rank) if axis not in (batch, time)))
        times = counting(x.shape[time], np.int32)
        lengths = lowering.cast(lengths, np.int32).viewed((lengths.size, 1))
        mirrored = lowering.apply("Sub", lowering.apply("Sub", lengths, 1), times)
        places = lowering.apply("Where", lowering.apply("Less", times, lengths), mirrored, times)
        return take(lowering, x.permuted(order), places, 1, 1).unpermuted(order)
