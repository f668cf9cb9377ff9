"""Layers that read or change a shape, and move no data unless a later layer needs it moved."""

import math

import numpy as np

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Shape, Tensor, broadcast_shapes, checked_axis
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.reductions import without

MAX_RANK = 16


def listed_sides(lowering: Lowering, shape: Tensor) -> list[int]:
    if shape.size > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes")
    return lowering.integers(shape)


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
        sides = listed_sides(lowering, shape)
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
        if x.rank + len(listed) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} axes")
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
class MoveAxis(Layer):
    source: int
    target: int

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        return x.moved(self.source, self.target)


@layer
class Expand(Layer):
    def lower(self, lowering: Lowering, x: Tensor, shape: Tensor) -> Tensor:
        return x.broadcast(broadcast_shapes(x.shape, tuple(listed_sides(lowering, shape))))
