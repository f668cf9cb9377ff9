"""Layers at the borders between the float and the 8-bit parts of a graph."""

import math
from typing import Literal

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.layers.base import Layer, channel_axis, layer, require_floats
from edgepool.ops.layers.convolutions import Convolution
from edgepool.ops.layers.elementwise import Activation, activate
from edgepool.ops.layers.products import MatMul
from edgepool.ops.layers.quantised.integer import IntegerProduct
from edgepool.ops.layers.reductions import collapse

_LEAST_WIDTH = 1e-30
_COUNTED_VALUES = 4096


@layer
class QuantizeRows(Layer):
    """Each vector along the last axis as uint8 over its own range: `x = stored * step + low`.

    Gives `stored`, `step` and `low`. No token's values depend on another token, or on padding.
    """

    def lower(self, lowering: Lowering, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        require_floats(x)
        apply = lowering.apply
        low, high = (
            collapse(lowering, x, [x.axis(-1)], reduce)
            for reduce in (primitives.Reduce("Min"), primitives.Reduce("Max"))
        )
        step = apply("Maximum", apply("Mul", apply("Sub", high, low), 1 / 255), _LEAST_WIDTH)
        levels = apply("RoundedProduct", apply("Sub", x, low), apply("Div", 1, step), 0)
        return lowering.cast(levels, "uint8"), step, low


@layer
class ScaledConvolution(Layer):
    """`sums * scale + bias` in float32, with a scale and a bias for each output channel."""

    convolution: Convolution
    activation: Activation | None = None

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        zero: Tensor,
        scale: Tensor,
        bias: Tensor,
    ) -> Tensor:
        sums = IntegerProduct(self.convolution).lower(lowering, x, weights, zero)
        axis = channel_axis(sums, self.convolution.layout)
        y = lowering.cast(sums.moved(axis, -1), FLOAT32)
        y = lowering.apply("Add", lowering.apply("Mul", y, scale), bias)
        return activate(lowering, y, self.activation).moved(-1, axis)


@layer
class ScaledMatMul(Layer):
    """What `QuantizeRows` gives, by int8 weights [outputs, depth] with a `scale` for each output.

    `totals` has the sum of each output's real weights.
    """

    activation: Activation | None = None

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        step: Tensor,
        low: Tensor,
        scale: Tensor,
        totals: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        apply = lowering.apply
        sums = IntegerProduct(MatMul(transpose_b=True)).lower(lowering, x, weights)
        y = apply("Mul", apply("Mul", lowering.cast(sums, FLOAT32), scale), step)
        y = apply("Add", y, apply("Mul", low.broadcast(y.shape), totals))
        return activate(lowering, y if bias is None else apply("Add", y, bias), self.activation)


@layer
class SpreadNaN(Layer):
    """`y`, but NaN in each row for which `x` has NaN or infinity. 8 bits cannot carry those."""

    def lower(self, lowering: Lowering, y: Tensor, x: Tensor) -> Tensor:
        if y.dtype != x.dtype:
            return y
        rows = int(x.shape[:1] == y.shape[:1])
        total = collapse(lowering, x, range(rows, x.rank), primitives.Reduce("Sum"))
        total = total.viewed((*y.shape[:rows], *[1] * (y.rank - rows)))
        return lowering.apply("Add", y, lowering.apply("Sub", total, total))


@layer
class IsWithin(Layer):
    """One bool: whether `earlier` holds, and each row of `x` is within limits for each channel.

    A row's values may pass them by `slack` on average, and must span `spread`. Those two are
    judged on some of its pixels.
    """

    axis: int
    slack: float = 0.0
    spread: float = 0.0

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        low: Tensor,
        high: Tensor,
        earlier: Tensor | None = None,
    ) -> Tensor:
        apply = lowering.apply
        x = x.moved(self.axis, -1) if x.rank > 1 else x.viewed((1, x.size))

        def by_row(function: Literal["Sum", "Min", "Max"], values: Tensor) -> Tensor:
            return collapse(lowering, values, range(1, x.rank), primitives.Reduce(function))

        counted = lowering.cast(_thinned(x) if self.slack else x, FLOAT32)
        beyond = apply("Maximum", apply("Sub", low, counted), apply("Sub", counted, high))
        allowed = self.slack * math.prod(counted.shape[1:])
        excess = apply("Sub", by_row("Sum", apply("ReLu", beyond)), allowed)
        if self.spread:
            some = lowering.dense(_thinned(x))
            ends = (lowering.cast(by_row(end, some), FLOAT32) for end in ("Max", "Min"))
            excess = apply("Maximum", excess, apply("Sub", self.spread, apply("Sub", *ends)))
        total = collapse(lowering, apply("ReLu", excess), [0], primitives.Reduce("Sum"))
        is_within = apply("Equal", total.viewed(()), 0)
        return is_within if earlier is None else apply("And", earlier, is_within)


def _thinned(x: Tensor) -> Tensor:
    """Evenly spaced pixels of each row, whose channels are last."""
    step = (math.prod(x.shape[1:]) / _COUNTED_VALUES) ** (1 / max(x.rank - 2, 1))
    for axis, side in enumerate(x.shape[1:-1], 1):
        x = x.sliced(axis, range(min(int(step), side) // 2, side, max(math.ceil(step), 1)))
    return x
