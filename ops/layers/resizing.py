"""Resizing, one axis after another, by places and weights that the shapes decide."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import FLOAT32, Array, DType, Shape, Tensor, checked_size
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions
from edgepool.ops.layers.indexing import take

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


class Stretch(NamedTuple):
    """What happens to one axis. `region` is the part of it to read, in fractions."""

    axis: int
    side: int
    length: int
    scale: float
    region: tuple[float, float]


def tap_tables(places: Array, weights: Array, side: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The constants of `resample`. A place beyond the side reads the nearest end."""
    return Tensor.of(np.clip(places, 0, side - 1), np.int32), Tensor.of(weights, dtype)


def resample(
    lowering: Lowering,
    x: Tensor,
    axis: int,
    tables: tuple[Tensor, Tensor],
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Weighted sums along an axis."""

    def work(x: Tensor) -> Tensor:
        shape = x.shape[0], tables[0].shape[0], x.shape[2]
        return lowering.emit(primitives.Resample(), [x, *tables], shape, dtype)

    return lowering.along(x, [axis], work)


def _cubic_weights(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@layer
class Resize(Layer):
    """ONNX's Resize, to `sizes` or by `scales`.

    `simple` rounding goes down when enlarging and up when shrinking. With `by_reciprocal`, places
    are multiplied by `in / out` as TFLite does: in float32 that can pick another nearest element.
    """

    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"] = (
        "round_prefer_floor"
    )
    axes: Shape = ()
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75
    extrapolation: float = 0.0
    by_reciprocal: bool = False

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        region: Tensor | None = None,
        scales: Tensor | None = None,
        sizes: Tensor | None = None,
    ) -> Tensor:
        return self.resized(
            lowering, x, self.stretches(lowering, x, region, scales, sizes), x.dtype
        )

    def stretches(
        self,
        lowering: Lowering,
        x: Tensor,
        region: Tensor | None = None,
        scales: Tensor | None = None,
        sizes: Tensor | None = None,
    ) -> list[Stretch]:
        """The axes that change. The fastest in memory comes first, while the tensor is small."""
        axes = [x.axis(axis) for axis in self.axes] or list(range(x.rank))
        sides = [x.shape[axis] for axis in axes]
        target = sizes if sizes and sizes.size else scales
        if target is None or target.shape != (len(set(axes)),) or not all(sides):
            raise ShapeError(
                f"it needs a size or scale for each of the axes {axes} of {describe(x)}"
            )
        if self.coordinates != "tf_crop_and_resize" or not (region and region.size):
            region = None
        elif region.shape != (2 * len(axes),):
            raise ShapeError(f"{describe(region)} is no region of {len(axes)} axes")
        bounds = lowering.numbers(region) if region else [0.0] * len(axes) + [1.0] * len(axes)
        wanted = lowering.numbers(target)
        changed = self._changed(x.size, axes, sides, wanted, target is scales, bounds)
        return sorted(changed, key=lambda stretch: abs(x.strides[stretch.axis]))

    @opaque
    def _changed(
        self,
        size: int,
        axes: list[int],
        sides: list[int],
        wanted: list[float],
        are_scales: bool,
        bounds: list[float],
    ) -> list[Stretch]:
        if not all(0 < value < 2**31 and (are_scales or value >= 1) for value in wanted):
            raise ShapeError(f"there is no resizing by {wanted}")
        if are_scales:
            factors = wanted
            lengths = [
                int(np.float32(f) * np.float32(n)) for f, n in zip(wanted, sides, strict=True)
            ]
        else:
            lengths = [int(length) for length in wanted]
            factors = [length / side for length, side in zip(lengths, sides, strict=True)]
            if self.aspect != "stretch":
                factors = [(min if self.aspect == "not_larger" else max)(factors)] * len(axes)
                lengths = [int(factors[0] * side + 0.5) for side in sides]
        checked_size([size // math.prod(sides), *lengths])
        regions = zip(bounds, bounds[len(axes) :], strict=False)
        found = map(Stretch, axes, sides, lengths, factors, regions)
        return [s for s in found if (s.length, s.scale, s.region) != (s.side, 1, (0, 1))]

    def resized(
        self, lowering: Lowering, x: Tensor, stretches: list[Stretch], dtype: DTypeLike
    ) -> Tensor:
        """Interpolated values are rounded to the nearest, where `dtype` holds integers."""
        if self.mode != "nearest" and stretches and x.dtype.kind != "f":
            x = lowering.cast(x, FLOAT32)
        if self.mode == "nearest":
            x = _picked(lowering, x, {s.axis: self._nearest(s) for s in stretches})
        else:
            for stretch in stretches:
                narrows = stretch is stretches[-1] and np.dtype(dtype).name in ("int8", "uint8")
                tables = self._taps(stretch, x.dtype)
                x = resample(lowering, x, stretch.axis, tables, dtype if narrows else None)
        for stretch in stretches if self.coordinates == "tf_crop_and_resize" else ():
            source = self._sources(stretch)
            if (outside := (source < 0) | (source > stretch.side - 1)).any():
                mask = Tensor.of(outside.reshape(-1, *[1] * (x.rank - stretch.axis - 1)))
                fill = lowering.cast(Tensor.of(self.extrapolation), x.dtype)
                x = lowering.apply("Where", mask, fill, x)
        rounds = x.dtype.kind == "f" and np.dtype(dtype).kind != "f"
        return lowering.cast(lowering.apply("Round", x) if rounds else x, dtype)

    def _sources(self, stretch: Stretch) -> Array:
        """Where each output element lies in the input, in float32 as other runtimes have it."""
        _, side, length, scale, (start, end) = stretch
        x = positions(length).astype(FLOAT32)

        def unscaled(x: Array) -> Array:
            return x * (side / length) if self.by_reciprocal else x / scale

        match self.coordinates:
            case "asymmetric":
                sources = unscaled(x)
            case "tf_half_pixel_for_nn":
                sources = unscaled(x + 0.5)
            case "align_corners":
                gaps, last = max(length - 1, 1), side - 1
                sources = x * (last / gaps) if self.by_reciprocal else x * last / gaps
            case "tf_crop_and_resize":
                fraction = x / (length - 1) if length > 1 else x + 0.5
                sources = np.nan_to_num((start + fraction * (end - start)) * (side - 1), nan=-1)
            case "pytorch_half_pixel" if length == 1:
                sources = x
            case "half_pixel_symmetric":
                sources = side / 2 * (1 - length / (scale * side)) + unscaled(x + 0.5) - 0.5
            case _:
                sources = unscaled(x + 0.5) - 0.5
        return sources

    @opaque
    def _nearest(self, stretch: Stretch) -> Tensor:
        source, rounding = self._sources(stretch), self.rounding
        if rounding == "simple":
            rounding = "ceil" if stretch.scale < 1 else "floor"
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        whole = np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor
        places = whole(source.astype(np.float64) + shift)
        return Tensor.of(np.clip(places, 0, stretch.side - 1), np.int32)

    @opaque
    def _taps(self, stretch: Stretch, dtype: DType) -> tuple[Tensor, Tensor]:
        source = self._sources(stretch)
        narrowing = min(stretch.scale, 1) if self.antialias else 1
        radius = math.ceil((1 if self.mode == "linear" else 2) / narrowing)
        centres = np.clip(source.astype(np.float64), -1, stretch.side)[:, np.newaxis]
        places = np.floor(centres) + positions(2 * radius) - (radius - 1)
        distance = np.abs(places - centres) * narrowing
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            weights = _cubic_weights(distance, self.cubic_a)
        if self.exclude_outside:
            weights[(places < 0) | (places >= stretch.side)] = 0
        totals = weights.sum(1, keepdims=True)
        return tap_tables(places, weights / np.where(totals == 0, 1, totals), stretch.side, dtype)


@opaque
def _repeats(places: Tensor, side: int) -> int:
    """How many times the places repeat each element in turn, or 0 if they do something else."""
    count = places.size // side
    return count if np.array_equal(places.array, positions(side).repeat(count)) else 0


def _picked(lowering: Lowering, x: Tensor, places: dict[int, Tensor]) -> Tensor:
    """Takes the given places along some axes. Where these only repeat pixels, that is one copy."""
    order = x.memory_order
    repeats = {axis: _repeats(own, x.shape[axis]) for axis, own in places.items()}
    if order[-1:] and order[-1] not in places and all(repeats.values()):
        sides, strides = [], []
        for axis in order:
            sides += [x.shape[axis], repeats[axis]] if axis in places else [x.shape[axis]]
            strides += [x.strides[axis], 0] if axis in places else [x.strides[axis]]
        repeated = Tensor(x.storage, tuple(sides), tuple(strides), x.offset)
        shape = [x.shape[axis] * repeats.get(axis, 1) for axis in order]
        return lowering.reshape(repeated, shape).unpermuted(order)
    for axis, own in places.items():
        pick = functools.partial(take, lowering, indices=own, axis=1)
        x = lowering.along(x, [axis], pick)
    return x
