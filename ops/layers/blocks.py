"""Layers that trade blocks of space for channels or for the batch."""

import math
from typing import Literal

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, Layout, layer
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.windows import channels_last, from_channels_last


@layer
class DepthToSpace(Layer):
    """Among the channels, `DCR` has the place in the block first and `CRD` has it last."""

    block: int
    mode: Literal["DCR", "CRD"] = "DCR"
    layout: Layout = "NCHW"

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        batch, height, width, channels = self.sides(x)
        n, depth = self.block, channels // self.block**2
        split = (n, n, depth) if self.mode == "DCR" else (depth, n, n)
        y = lowering.reshape(channels_last(x, self.layout), (batch, height, width, *split))
        y = y if self.mode == "DCR" else y.moved(3, -1)
        y = lowering.reshape(y.moved(3, 2), (batch, height * n, width * n, depth))
        return from_channels_last(y, self.layout)

    def sides(self, x: Tensor) -> tuple[int, ...]:
        if x.rank != 4 or self.block < 1:
            raise ShapeError(f"{describe(x)} has no square blocks of {self.block}")
        return channels_last(x, self.layout).shape


@layer
class SpaceToDepth(DepthToSpace):
    """The inverse of `DepthToSpace`."""

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        (batch, height, width, depth), n = self.sides(x), self.block
        split = (batch, height // n, n, width // n, n, depth)
        y = lowering.reshape(channels_last(x, self.layout), split).moved(2, 3)
        y = y if self.mode == "DCR" else y.moved(-1, 3)
        y = lowering.reshape(y, (*y.shape[:3], depth * n * n))
        return from_channels_last(y, self.layout)


def _blocks(
    lowering: Lowering, x: Tensor, block: Tensor, margins: Tensor
) -> tuple[list[int], dict[int, tuple[int, int]]]:
    sides, counts = lowering.integers(block), lowering.integers(margins)
    fits = 0 < len(sides) < x.rank and len(counts) == 2 * len(sides)
    if not fits or min(sides) < 1 or min(counts) < 0:
        raise ShapeError(f"{describe(x)} has no blocks of {sides} with the margins {counts}")
    return sides, dict(enumerate(zip(counts[::2], counts[1::2], strict=True), 1))


@layer
class SpaceToBatch(Layer):
    """Pads the axes after the first, and makes each place in a block a part of the batch."""

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        block: Tensor,
        pads: Tensor,
        value: Tensor | None = None,
    ) -> Tensor:
        sides, margins = _blocks(lowering, x, block, pads)
        x = framed(lowering, x, margins, value or Tensor.of(0, x.dtype))
        counts = [length // side for length, side in zip(x.shape[1:], sides, strict=False)]
        pairs = [n for pair in zip(counts, sides, strict=True) for n in pair]
        batch, rest = x.shape[0], x.shape[len(sides) + 1 :]
        y = lowering.reshape(x, (batch, *pairs, *rest))
        for axis in range(len(sides)):
            y = y.moved(2 * axis + 2, axis)
        return lowering.reshape(y, (batch * math.prod(sides), *counts, *rest))


@layer
class BatchToSpace(Layer):
    """The inverse of `SpaceToBatch`."""

    def lower(self, lowering: Lowering, x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
        sides, margins = _blocks(lowering, x, block, crops)
        batch = x.shape[0] // math.prod(sides)
        y = lowering.reshape(x, (*sides, batch, *x.shape[1:]))
        for axis in reversed(range(len(sides))):
            y = y.moved(axis, 2 * axis + 2)
        lengths = [count * side for count, side in zip(x.shape[1:], sides, strict=False)]
        y = lowering.reshape(y, (batch, *lengths, *x.shape[len(sides) + 1 :]))
        for axis, (before, after) in margins.items():
            y = y.sliced(axis, range(before, y.shape[axis] - after))
        return y
