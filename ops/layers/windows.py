"""Sliding windows, and pooling by them."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.primitives import Pair, Pooling, Window
from edgepool.ops.compiler.tensor import (
    Array,
    Shape,
    Tensor,
    checked_size,
    dense_strides,
    limits,
    memoised,
)
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, Layout, layer, positions, require_floats
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.reductions import collapse

Padding: TypeAlias = tuple[Pair, ...] | Literal["SameUpper", "SameLower"]
"""(before, after) for each spatial axis, or enough to give `ceil(side / stride)` outputs."""


class Travel(NamedTuple):
    """How a window moves along one axis, and in how many places it stops."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    stops: int = 1

    @property
    def reach(self) -> int:
        """How far the windows extend, from the start of the padding."""
        return (self.stops - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def overhanging(self, side: int) -> "Travel":
        """A copy with enough padding after the input to cover all of the last window."""
        return self._replace(after=max(self.after, self.reach - self.before - side))

    def counts(self, side: int, with_padding: bool) -> Array:
        """How many elements each window has in the input, or in the input and its padding."""
        low, high = (-self.before, side + self.after) if with_padding else (0, side)
        starts = positions(self.stops) * self.stride - self.before
        first, end = (
            np.clip(-((starts - n) // self.dilation), 0, self.kernel) for n in (low, high)
        )
        return np.asarray(end - first)

    def taps(self, padded: Tensor, axis: int) -> Tensor:
        """A view with the stops along `axis`, and each window's elements on a new last axis."""
        assert self.reach <= padded.shape[axis]
        shape, strides = [*padded.shape, self.kernel], [*padded.strides, 0]
        shape[axis] = self.stops
        strides[axis], strides[-1] = strides[axis] * self.stride, strides[axis] * self.dilation
        if not checked_size(shape):
            return Tensor.new(padded.dtype, shape)
        return Tensor(padded.storage, tuple(shape), tuple(strides), padded.offset)


def slide(
    sides: Shape,
    kernel: Shape,
    strides: Shape,
    dilations: Shape,
    padding: Padding,
    ceiling: bool = False,
) -> list[Travel]:
    pads = padding if isinstance(padding, str) else tuple([(a, b) for a, b in padding])
    return list(
        _slide(tuple(sides), tuple(kernel), tuple(strides), tuple(dilations), pads, ceiling)
    )


@memoised
def _slide(
    sides: Shape, kernel: Shape, strides: Shape, dilations: Shape, padding: Padding, ceiling: bool
) -> list[Travel]:
    count = len(sides)
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = ((0, 0),) * count if isinstance(padding, str) or not padding else padding
    if any(len(values) != count for values in (kernel, strides, dilations, pads)):
        raise ShapeError(f"the window does not have the input's {count} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(min(pad) for pad in pads) < 0:
        raise ShapeError("kernel sides, strides and dilations must be positive, and pads from 0")
    checked_size(kernel)
    travels = []
    for side, k, stride, dilation, (before, after) in zip(
        sides, kernel, strides, dilations, pads, strict=True
    ):
        span = (k - 1) * dilation + 1
        if isinstance(padding, str):
            total = max((-(-side // stride) - 1) * stride + span - side, 0)
            before = total // 2 if padding == "SameUpper" else total - total // 2
            after = total - before
        room = checked_size([side + before + after]) - span
        stops = (-(-room // stride) if ceiling else room // stride) + 1
        if ceiling and (stops - 1) * stride >= side + before:
            stops -= 1
        if stops < 1 or not side:
            raise ShapeError(f"a window of {span} does not fit in a side of {side} and its padding")
        checked_size([max(stride, dilation, span)])
        travels.append(Travel(k, stride, dilation, before, after, stops))
    checked_size([travel.reach for travel in travels])
    return travels


@memoised
def as_window(*travels: Travel) -> tuple[Window, Pair]:
    """The window, and the output's height and width. One spatial axis counts as the width."""
    *window, output = zip(*[Travel()] * (2 - len(travels)), *travels, strict=True)
    return Window(*window), output


def channels_last(x: Tensor, layout: Layout) -> Tensor:
    if x.rank < 3:
        raise ShapeError(f"it takes a batch, channels and spatial axes, not {describe(x)}")
    return x.moved(1, -1) if layout == "NCHW" else x


def from_channels_last(y: Tensor, layout: Layout) -> Tensor:
    return y.moved(-1, 1) if layout == "NCHW" else y


def pool(lowering: Lowering, image: Tensor, pooling: Pooling, sides: Sequence[int]) -> Tensor:
    """Pools an NHWC view in the layout that it already has in memory."""
    batch, height, width, channels = image.shape
    planar = image.moved(-1, 1)
    if planar.is_dense and not image.is_dense:
        planes = planar.viewed((batch * channels, height, width, 1))
        pooled = lowering.emit(pooling, [planes], (batch * channels, *sides, 1))
        return pooled.viewed((batch, channels, *sides)).moved(1, -1)
    return lowering.emit(pooling, [lowering.dense(image)], (batch, *sides, channels))


@layer
class Pooling2d(Layer):
    """Pools over any number of spatial axes, two at a time.

    `IgnoreValue` counts padding in an average, and `Exclude` does not. `Total` does not divide.
    """

    pool: Literal["Max", "Average", "L2"]
    kernel: Shape
    strides: Shape = ()
    dilations: Shape = ()
    padding: Padding = ()
    rounding: Literal["Floor", "Ceiling"] = "Floor"
    padding_method: Literal["Exclude", "IgnoreValue", "Total"] = "Exclude"
    layout: Layout = "NCHW"

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        if self.pool != "Max":
            require_floats(x)
        y = channels_last(x, self.layout)
        travels = self.travels(y)
        if self.padding_method == "Total":
            travels = [t.overhanging(side) for t, side in zip(travels, y.shape[1:], strict=False)]
        for end in range(y.rank - 1, 1, -2):
            start = max(end - 2, 1)
            before, sides, after = y.shape[:start], y.shape[start:end], y.shape[end:]
            window, stops = as_window(*travels[start - 1 : end - 1])
            image = lowering.reshape(y, (math.prod(before), *(1, *sides)[-2:], math.prod(after)))
            pooling = Pooling(self.pool, window, self.padding_method != "Exclude")
            y = pool(lowering, image, pooling, stops)
            y = lowering.reshape(y, (*before, *stops[-len(sides) :], *after))
        if self.padding_method == "Total" and self.pool != "Max":
            y = lowering.apply(
                "Mul", y, math.prod(self.kernel) ** (0.5 if self.pool == "L2" else 1)
            )
        return from_channels_last(y, self.layout)

    def travels(self, image: Tensor) -> list[Travel]:
        window = self.kernel, self.strides, self.dilations, self.padding
        return slide(image.shape[1:-1], *window, self.rounding == "Ceiling")


@layer
class PoolingIndices(Layer):
    """Where in the flattened NCHW input each maximum of `pooling` lies."""

    pooling: Pooling2d
    column_major: bool = False

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        travels = self.pooling.travels(channels_last(x, "NCHW"))
        sides = x.shape[2:]
        strides = dense_strides(sides[::-1])[::-1] if self.column_major else dense_strides(sides)
        places = Tensor.of(positions(x.size)).viewed(x.shape)
        places = Tensor(places.storage, x.shape, (*places.strides[:2], *strides))

        def windows(x: Tensor, fill: float) -> Tensor:
            for axis, travel in enumerate(travels, 2):
                margins = {axis: (travel.before, travel.overhanging(x.shape[axis]).after)}
                x = travel.taps(framed(lowering, x, margins, Tensor.of(fill, x.dtype)), axis)
            count = math.prod(self.pooling.kernel)
            return lowering.dense(x).viewed((x.size // count, 1, count, 1))

        seen = windows(x, limits(x.dtype)[0])
        best = collapse(lowering, seen, [2], primitives.ArgReduce("Max"), "int32")
        picks = lowering.dense(best).viewed((best.size, 1))
        found = lowering.emit(
            primitives.Gather(), [windows(places, -1), picks], best.shape, np.int64
        )
        return found.viewed((*x.shape[:2], *(travel.stops for travel in travels)))
