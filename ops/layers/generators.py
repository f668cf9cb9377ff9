"""Layers that make a tensor from a few numbers."""

import math

import numpy as np

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Shape, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import MAX_TABLE_ENTRIES, Layer, layer, positions
from edgepool.ops.layers.shapes import listed_sides


@layer
class Fill(Layer):
    value: int
    dtype: str
    shape: Shape = ()

    def lower(self, lowering: Lowering) -> Tensor:
        return Tensor.of(self.value, self.dtype).broadcast(self.shape)


@layer
class Range(Layer):
    def lower(self, lowering: Lowering, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
        first, last, stride = map(lowering.number, (start, limit, step))
        if not stride or not math.isfinite((last - first) / stride):
            raise ShapeError(f"there is no range from {first} to {last} in steps of {stride}")
        exact = isinstance(stride, int)
        count = -((first - last) // stride) if exact else math.ceil((last - first) / stride)
        return Tensor.of((first + positions(max(int(count), 0)) * stride).astype(start.dtype))


@layer
class Noise(Layer):
    """Standard normal values that follow from the seed, so every board draws the same."""

    seed: int

    def lower(self, lowering: Lowering, shape: Tensor) -> Tensor:
        sides = listed_sides(lowering, shape)
        if min(sides, default=0) < 0 or math.prod(sides) > MAX_TABLE_ENTRIES:
            raise ShapeError(f"it cannot draw noise of shape {sides}")
        # NumPy keeps only this generator's stream the same from release to release.
        values = np.random.RandomState(self.seed).standard_normal(sides)
        return Tensor.of(values.astype(np.float32))


@layer
class Band(Layer):
    """Zeroes each matrix outside the diagonals from `low` to `high`. Either may be left out."""

    def lower(
        self, lowering: Lowering, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
    ) -> Tensor:
        rows, columns = (positions(x.shape[x.axis(axis)]) for axis in (-2, -1))
        first = -math.inf if low is None else lowering.integer(low)
        last = math.inf if high is None else lowering.integer(high)
        diagonal = lowering.apply("Sub", Tensor.of(columns), Tensor.of(rows[:, np.newaxis])).array
        return lowering.apply("Where", Tensor.of((first <= diagonal) & (diagonal <= last)), x, 0)
