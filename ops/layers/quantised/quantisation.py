"""Converts between real numbers and the integers that stand for them."""

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.primitives import Pair
from edgepool.ops.compiler.tensor import FLOAT32, Tensor, limits
from edgepool.ops.errors import ShapeError
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import Layer, layer, require_floats
from edgepool.ops.layers.reductions import collapse
from edgepool.ops.wire import travels


@travels
@immutable
class Quantisation:
    """`real = (stored - zero_point) * scale`. With an `axis`, each entry on it has its own."""

    dtype: str
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The second and third inputs of `Quantize` and `Dequantize`."""
        shape = () if self.axis is None else (-1,)
        scale = np.array(self.scales, FLOAT32).reshape(shape)
        return scale, np.array(self.zero_points).astype(self.dtype).reshape(shape)

    def bounds(self, low: float, high: float) -> Pair:
        """The integers that stand for two real values, with a tie going away from zero."""
        levels = np.array([low, high]) / self.scale
        rounded = np.trunc(levels + np.copysign(0.5, levels)) + self.zero_point
        lowest, highest = np.clip(rounded, *limits(np.dtype(self.dtype)))
        return int(lowest), int(highest)

    def real(self, lowering: Lowering, x: Tensor) -> Tensor:
        return Dequantize(self.axis or 0).lower(lowering, x, *map(Tensor.of, self.arrays()))

    def stored(
        self, lowering: Lowering, x: Tensor, factor: Tensor | float, bounds: Pair | None = None
    ) -> Tensor:
        """`round(x * factor) + zero_point` as stored: saturated, or kept within `bounds`."""
        whole = lowering.apply("RoundedProduct", x, factor, self.zero_point)
        if bounds is not None and bounds != limits(np.dtype(self.dtype)):
            whole = lowering.apply("BoundedReLu", whole, a=bounds[1], b=bounds[0])
        return lowering.cast(whole, self.dtype)


def _spread(lowering: Lowering, values: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """A scale or zero point, in a shape that broadcasts to that of `x`."""
    if values.size == 1:
        return values.viewed(())
    axis = x.axis(axis)
    before, side, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if block < 1 and values.shape == (side,):
        return values.viewed((side, *[1] * len(after)))
    count = -(-side // max(block, 1))
    if values.shape != (*before, count, *after):
        raise ShapeError(f"{describe(values)} does not suit axis {axis} of {describe(x)}")
    block = min(max(block, 1), side)
    spread = values.viewed((*before, count, 1, *after)).broadcast((*before, count, block, *after))
    return lowering.reshape(spread, (*before, count * block, *after)).sliced(axis, range(side))


@layer
class Quantize(Layer):
    """Quantises with one scale, one for each entry along `axis`, or one for each `block`."""

    axis: int = 1
    block: int = 0

    def lower(self, lowering: Lowering, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        require_floats(scale)
        scale, offset = (
            _spread(lowering, lowering.cast(values, scale.dtype), x, self.axis, self.block)
            for values in (scale, zero)
        )
        levels = lowering.apply("RoundedQuotient", lowering.cast(x, scale.dtype), scale, offset)
        return lowering.cast(levels, zero.dtype)


@layer
class Dequantize(Layer):
    """The inverse of `Quantize`, in the type of the scale."""

    axis: int = 1
    block: int = 0

    def lower(
        self, lowering: Lowering, x: Tensor, scale: Tensor, zero: Tensor | None = None
    ) -> Tensor:
        require_floats(scale)
        y = lowering.cast(x, scale.dtype)
        if zero is not None and zero.scalar != 0:
            zero = lowering.cast(zero, scale.dtype)
            y = lowering.apply("Sub", y, _spread(lowering, zero, x, self.axis, self.block))
        return lowering.apply("Mul", y, _spread(lowering, scale, x, self.axis, self.block))


@layer
class DynamicQuantize(Layer):
    """Quantises to uint8 over the tensor's range and 0. Also gives the scale and zero point."""

    def lower(self, lowering: Lowering, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        require_floats(x)
        apply = lowering.apply
        low, high = (
            apply(bound, collapse(lowering, x, range(x.rank), reduce).viewed(()), 0)
            for bound, reduce in (
                ("Minimum", primitives.Reduce("Min")),
                ("Maximum", primitives.Reduce("Max")),
            )
        )
        width = apply("Sub", high, low)
        scale = apply("Where", apply("Equal", width, 0), 1, apply("Div", width, 255))
        zero = lowering.cast(apply("Round", apply("Div", apply("Neg", low), scale)), np.uint8)
        return Quantize().lower(lowering, x, scale, zero), scale, zero
