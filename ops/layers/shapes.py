"""Layers that read or change a shape, and move no data unless a later layer needs it moved."""

import math

import numpy as np

from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.reductions import without
from edgepool.ops.lowering import Lowering
from edgepool.ops.tensor import Shape, Tensor, broadcast_shapes, checked_axis


@layer
class Identity(Layer):
    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        return x


@layer
class ShapeOf(Layer):
    start: int = 0
    end: int | None = None

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        return Tensor.of(x.shape[self.start : self.end], np.int64)


@layer
class Reshape(Layer):
    """One side may be -1. A side of 0 keeps the input's, unless `allow_zero`."""

    allow_zero: bool = False

    def lower(self, lowering: Lowering, x: Tensor, shape: Tensor) -> Tensor:
        sides = lowering.integers(shape)
        if not self.allow_zero:
            sides = [side or x.shape[x.axis(axis)] for axis, side in enumerate(sides)]
        if sides.count(-1) == 1 and (rest := -math.prod(sides)) > 0 and x.size % rest == 0:
            sides[sides.index(-1)] = x.size // rest
        return lowering.reshape(x, sides)


@layer
class Flatten(Layer):
    """To a matrix, with the axes before `axis` as its rows."""

    axis: int = 1

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        axis = x.rank if self.axis == x.rank else x.axis(self.axis)
        return lowering.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@layer
class Squeeze(Layer):
    def lower(self, lowering: Lowering, x: Tensor, axes: Tensor | None = None) -> Tensor:
        units = {axis for axis, side in enumerate(x.shape) if side == 1}
        chosen = units if axes is None else {x.axis(i) for i in lowering.integers(axes)}
        if not chosen <= units:
            raise ShapeError(f"axes {sorted(chosen)} of {list(x.shape)} are not all of size 1")
        return without(x, chosen)


@layer
class Unsqueeze(Layer):
    def lower(self, lowering: Lowering, x: Tensor, axes: Tensor) -> Tensor:
        listed = lowering.integers(axes)
        sides = list(x.shape)
        for axis in sorted(checked_axis(axis, x.rank + len(listed)) for axis in listed):
            sides.insert(axis, 1)
        return x.viewed(sides)


@layer
class Transpose(Layer):
    """Without an order, reverses the axes."""

    order: Shape | None = None

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        order = range(x.rank)[::-1] if self.order is None else [x.axis(i) for i in self.order]
        if sorted(order) != list(range(x.rank)):
            raise ShapeError(f"{list(order)} is no order of {x.rank} axes")
        return x.permuted(order)


@layer
class Expand(Layer):
    def lower(self, lowering: Lowering, x: Tensor, shape: Tensor) -> Tensor:
        return x.broadcast(broadcast_shapes(x.shape, tuple(lowering.integers(shape))))


@layer
class Slice(Layer):
    """Bounds count from the end if negative, and are clamped to the axis."""

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        starts: Tensor,
        ends: Tensor,
        axes: Tensor | None = None,
        steps: Tensor | None = None,
    ) -> Tensor:
        firsts, lasts = lowering.integers(starts), lowering.integers(ends)
        chosen = list(range(len(firsts))) if axes is None else lowering.integers(axes)
        strides = [1] * len(firsts) if steps is None else lowering.integers(steps)
        if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
            raise ShapeError("starts, ends, axes and steps must be equally long, with no step of 0")
        for axis, first, last, step in zip(
            map(x.axis, chosen), firsts, lasts, strides, strict=True
        ):
            side = x.shape[axis]
            x = x.sliced(axis, range(side)[max(first, -side) : last : step])
        return x


@layer
class Split(Layer):
    """Into `count` outputs: of the given sizes, or equal with the last one shorter."""

    count: int
    axis: int = 0

    def lower(
        self, lowering: Lowering, x: Tensor, sizes: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        axis = x.axis(self.axis)
        side, each = x.shape[axis], -(-x.shape[axis] // max(self.count, 1))
        equal = [max(min(each, side - i * each), 0) for i in range(self.count)]
        lengths = equal if sizes is None else lowering.integers(sizes)
        if len(lengths) != self.count or sum(lengths) != side or min(lengths, default=-1) < 0:
            raise ShapeError(f"a side of {side} does not split into {self.count} as {lengths}")
        ends = np.cumsum(lengths).tolist()
        return tuple(x.sliced(axis, range(e - n, e)) for n, e in zip(lengths, ends, strict=True))
