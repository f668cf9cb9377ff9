"""Layers that read an image between its pixels, at places that are data."""

import itertools
import math
from typing import Literal

import numpy as np

from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Array, Shape, Tensor, dense_strides
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.indexing import entry, take
from edgepool.ops.layers.resizing import resample, tap_tables
from edgepool.ops.layers.windows import channels_last

_MAX_SPATIAL_AXES = 3


@layer
class GridSample(Layer):
    """Reads NCHW at a grid [batch, ..., axes] of coordinates from -1 to 1, the last axis first."""

    mode: Literal["linear", "nearest"] = "linear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def lower(self, lowering: Lowering, x: Tensor, grid: Tensor) -> Tensor:
        require_floats(x)
        image, apply = channels_last(x, "NCHW"), lowering.apply
        batch, *sides, channels = image.shape
        fits = grid.rank == x.rank and grid.shape[-1] == len(sides) <= _MAX_SPATIAL_AXES
        if not fits or not all(sides):
            raise ShapeError(f"{describe(grid)} is no grid over {describe(x)}")
        grid = lowering.cast(grid, x.dtype)
        pixels = lowering.reshape(image, (batch, math.prod(sides), channels))
        neighbours = [
            self._neighbours(lowering, entry(grid, -1, len(sides) - 1 - axis), side, stride)
            for axis, (side, stride) in enumerate(
                zip(sides, dense_strides(tuple(sides)), strict=True)
            )
        ]
        total = None
        for (place, weight), *others in itertools.product(*neighbours):
            for offset, factor in others:
                place, weight = apply("Add", place, offset), apply("Mul", weight, factor)
            term = apply(
                "Mul", take(lowering, pixels, place, 1, 1), weight.viewed((*weight.shape, 1))
            )
            total = term if total is None else apply("Add", total, term)
        assert total is not None
        return total.moved(-1, 1)

    def _neighbours(
        self, lowering: Lowering, coordinate: Tensor, side: int, stride: int
    ) -> list[tuple[Tensor, Tensor]]:
        """The offset and the weight of each pixel that counts along one axis."""
        apply = lowering.apply
        span = side - 1 if self.align_corners else side
        if self.padding == "reflection":
            folded = apply("Mod", apply("Add", coordinate, 1), 4)
            coordinate = apply("Sub", 1, apply("Abs", apply("Sub", folded, 2)))
        place = apply("Mul", apply("Add", coordinate, 1), span / 2)
        place = place if self.align_corners else apply("Sub", place, 0.5)
        if self.padding != "zeros":
            place = apply("BoundedReLu", place, a=side - 1, b=0)
        if self.mode == "nearest":
            taps = [(apply("Round", place), Tensor.of(1, place.dtype).broadcast(place.shape))]
        else:
            low = apply("Floor", place)
            beyond = apply("Sub", place, low)
            taps = [(low, apply("Sub", 1, beyond)), (apply("Add", low, 1), beyond)]
        neighbours = []
        for at, weight in taps:
            within = apply("BoundedReLu", at, a=side - 1, b=0)
            offset = apply("Mul", lowering.cast(within, np.int32), stride)
            neighbours.append((offset, apply("Where", apply("Equal", at, within), weight, 0)))
        return neighbours


@layer
class RoiAlign(Layer):
    """Averages NCHW over the `sides` bins of each box (x1, y1, x2, y2), with `samples` a side.

    With no `samples`, there is about one for each pixel.
    """

    sides: Shape
    samples: int = 0
    scale: float = 1.0
    half_pixel: bool = True

    def lower(self, lowering: Lowering, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        require_floats(x)
        if x.rank != 4 or not x.size or boxes.shape != (images.size, 4) or min(self.sides) < 1:
            raise ShapeError(f"{describe(boxes)} are no boxes in {describe(x)}")
        corners = lowering.values(boxes) * self.scale - 0.5 * self.half_pixel
        owners = lowering.integers(images)
        if not np.isfinite(corners).all() or any(not 0 <= i < x.shape[0] for i in owners):
            raise ShapeError("a box is not finite, or is in no image of the batch")
        crops = [Tensor.new(x.dtype, (0, x.shape[1], *self.sides))]
        for owner, (left, top, right, bottom) in zip(owners, corners.tolist(), strict=True):
            crop = x.sliced(0, range(owner, owner + 1))
            taps = {
                2: self._taps(top, bottom, self.sides[0], x.shape[2]),
                3: self._taps(left, right, self.sides[1], x.shape[3]),
            }
            for axis, (places, _) in taps.items():
                crop = crop.sliced(axis, range(places.min(), places.max() + 1))
            for axis, (places, weights) in taps.items():
                tables = tap_tables(places - places.min(), weights, crop.shape[axis], crop.dtype)
                crop = resample(lowering, crop, axis, tables)
            crops.append(crop)
        return lowering.concatenate(crops, 0)

    def _taps(self, start: float, end: float, bins: int, side: int) -> tuple[Array, Array]:
        width = (end - start if self.half_pixel else max(end - start, 1)) / bins
        wanted = self.samples if self.samples > 0 else math.ceil(width)
        count = max(wanted, 1)
        at = start + (positions(bins * count).reshape(bins, count) + 0.5) * width / count
        share = ((at >= -1) & (at <= side) & (wanted > 0)) / count
        at = np.clip(at, 0, side - 1)
        low = at.astype(np.int64)
        places = np.hstack([low, np.minimum(low + 1, side - 1)])
        return places, np.hstack([(1 - at + low) * share, (at - low) * share])
