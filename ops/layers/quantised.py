"""A layer between 8-bit tensors.

Sums are exact, curves are tables, and what is left is single float32 operations, which round the
same way everywhere. So every machine gives the same bytes.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from edgepool.ops import primitives
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, channel_axis, layer
from edgepool.ops.layers.convolutions import Convolution
from edgepool.ops.layers.elementwise import Activation, ElementwiseBinary, ElementwiseUnary
from edgepool.ops.layers.integer import (
    EIGHT_BITS,
    IntegerSummation,
    Requantisation,
    centred,
    plain_sums,
)
from edgepool.ops.layers.normalisation import L2Normalization, Softmax
from edgepool.ops.layers.products import FullyConnected, MatMul
from edgepool.ops.layers.quantisation import Quantisation
from edgepool.ops.layers.reductions import GlobalPooling, Reduce, collapse
from edgepool.ops.layers.resizing import Resize
from edgepool.ops.layers.shapes import Identity
from edgepool.ops.layers.transposed import TransposeConvolution
from edgepool.ops.layers.windows import Pooling2d, as_window, channels_last, from_channels_last
from edgepool.ops.lowering import Lowering, describe
from edgepool.ops.primitives import Pair
from edgepool.ops.tensor import FLOAT32, Tensor, limits

_AWAY_FROM_ZERO = 1 + 2**-20
_UPWARDS = 2**-10
"""Averages and interpolations often tie. These decide a tie as LiteRT does, and nothing else."""


@layer
class Quantised(Layer):
    """`layer` on the real values of its inputs, kept from `low` to `high` and stored as `output`.

    The first input has one scale and 8 bits. An input with no quantisation is taken as it is.
    """

    layer: Layer
    inputs: tuple[Quantisation | None, ...]
    output: Quantisation
    low: float = -math.inf
    high: float = math.inf

    @property
    def kind(self) -> str:
        return f"Quantised{self.layer.kind}"

    def lower(self, lowering: Lowering, x: Tensor, *others: Tensor | None) -> Tensor:
        for tensor, quantisation in zip((x, *others), self.inputs, strict=True):
            if tensor and quantisation and tensor.dtype != quantisation.dtype:
                raise ShapeError(f"{describe(tensor)} has a zero point of {quantisation.dtype}")
        return _exact(self.layer, self, lowering, x, *others) or self.in_floats(
            lowering, x, *others
        )

    @property
    def first(self) -> Quantisation:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def bounds(self) -> Pair:
        lowest, highest = limits(np.dtype(self.output.dtype))
        steps = np.array([self.low, self.high]) / self.output.scale
        rounded = np.trunc(steps + np.copysign(0.5, steps)) + self.output.zero_point
        low, high = np.clip(rounded, lowest, highest)
        return int(low), int(high)

    def in_floats(self, lowering: Lowering, *inputs: Tensor | None) -> Tensor:
        pairs = zip(inputs, self.inputs, strict=True)
        real = [q.real(lowering, x) if x and q else x for x, q in pairs]
        if self.layer == ElementwiseBinary("SqDiff"):  # As two operations, which round alike.
            difference = ElementwiseBinary("Sub").lower(lowering, *real)  # type: ignore[arg-type]
            y: object = lowering.apply("Square", difference)
        else:
            y = self.layer.lower(lowering, *real)
        assert isinstance(y, Tensor)
        return self.stored(lowering, lowering.apply("Mul", y, 1 / self.output.scale))

    def stored(self, lowering: Lowering, steps: Tensor, offset: float | None = None) -> Tensor:
        """Steps of the output's scale. An `offset` is added before rounding, as the zero point."""
        output = self.output
        if offset is not None:
            steps = lowering.apply("Add", steps, offset) if offset else steps
            output = replace(output, zero_points=(0,))
        if self.bounds != limits(np.dtype(output.dtype)):
            low, high = (bound - output.zero_point for bound in self.bounds)
            steps = lowering.apply("BoundedReLu", steps, a=high, b=low)
        return output.stored(lowering, steps)

    def summation(
        self, lowering: Lowering, weights: Tensor, bias: Tensor | None, axis: int
    ) -> IntegerSummation | None:
        """None unless the weights have 8 bits, with a scale that is shared or lies along `axis`."""
        own = self.inputs[1]
        if own is None or own.dtype not in EIGHT_BITS or (bias and not bias.is_constant):
            return None
        if own.axis is not None and (
            weights.axis(own.axis) != weights.axis(axis) or len(own.scales) != weights.shape[axis]
        ):
            return None
        scales, zeros = own.arrays()
        step = np.float32(self.first.scale) * scales
        whole = np.zeros(())
        if bias is not None:
            scale, zero = self.inputs[2].arrays() if self.inputs[2] else (np.ones(()), np.zeros(()))
            if bias.rank > 1 or len({bias.size, scale.size, step.size} - {1}) > 1:
                return None
            whole = np.rint((bias.array.astype(np.float64) - zero) * scale / step)
        if not (np.abs(whole) < 2**31).all():
            return None
        factor = Tensor.of(step / np.float32(self.output.scale))
        finish = Requantisation(Tensor.of(whole, np.int32), factor, self.output, self.bounds)
        return IntegerSummation(Tensor.of(self.first.arrays()[1]), Tensor.of(zeros), finish)


@functools.singledispatch
def _exact(inner: Layer, layer: Quantised, lowering: Lowering, *inputs: Tensor) -> Tensor | None:
    """The layer's result, or None where its real values must be computed."""
    return None


@_exact.register
def _convolution(
    inner: Convolution,
    layer: Quantised,
    lowering: Lowering,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    shape: Tensor | None = None,
) -> Tensor | None:
    inner = inner.sized(lowering, shape) if isinstance(inner, TransposeConvolution) else inner
    inner.check_per_channel(weights, bias)
    summation = layer.summation(lowering, weights, bias, inner.output_axis)
    if summation is None or inner.activation or (inner.output_axis and inner.groups > 1):
        return None
    return inner.summed(lowering, x, weights, summation)


@_exact.register
def _matmul(
    inner: MatMul, layer: Quantised, lowering: Lowering, a: Tensor, b: Tensor
) -> Tensor | None:
    summation = (
        layer.summation(lowering, b, None, -2 if inner.transpose_b else -1) if b.rank > 1 else None
    )
    return summation and summation.multiply(lowering, inner, a, b)


@_exact.register
def _fully_connected(
    inner: FullyConnected,
    layer: Quantised,
    lowering: Lowering,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
) -> Tensor | None:
    rows, axis = inner.rows(lowering, x, weights), int(not inner.transpose_weights)
    summation = layer.summation(lowering, weights, bias, axis)
    if (
        summation is None
        or inner.activation
        or (bias and bias.size not in (1, weights.shape[axis]))
    ):
        return None
    return summation.multiply(lowering, MatMul(transpose_b=inner.transpose_weights), rows, weights)


def look_up(lowering: Lowering, table: Tensor, x: Tensor) -> Tensor:
    """The entry of each byte of `x`, in the memory order that `x` has."""
    order = x.memory_order
    picks = lowering.dense(x.permuted(order))
    inputs = [table.viewed((1, 1, 256, 1)), picks.viewed((1, x.size))]
    found = lowering.emit(primitives.Gather(), inputs, (1, 1, x.size, 1))
    return found.viewed(picks.shape).unpermuted(order)


@_exact.register
def _curve(
    inner: Activation | ElementwiseUnary, layer: Quantised, lowering: Lowering, x: Tensor
) -> Tensor | None:
    every = Tensor.of(np.arange(256, dtype=np.uint8).view(x.dtype))
    return look_up(lowering, layer.in_floats(lowering, every), x)


@_exact.register
def _requantise(inner: Identity, layer: Quantised, lowering: Lowering, x: Tensor) -> Tensor:
    before, after = layer.first, layer.output
    (lowest, _), whole_range = limits(x.dtype), limits(np.dtype(after.dtype))
    if (
        before.scale == after.scale
        and before.zero_point - lowest == after.zero_point - whole_range[0]
    ):
        y = lowering.cast(x, after.dtype)
        y = (
            y
            if x.dtype == y.dtype
            else lowering.apply("Xor", y, -128 if y.dtype.kind == "i" else 128)
        )
        for function, bound, limit in zip(
            ("Maximum", "Minimum"), layer.bounds, whole_range, strict=True
        ):
            y = y if bound == limit else lowering.apply(function, y, bound)
        return y
    real = before.real(lowering, x)
    return layer.stored(lowering, lowering.apply("Div", real, after.scale))


@_exact.register
def _binary(
    inner: ElementwiseBinary, layer: Quantised, lowering: Lowering, x: Tensor, y: Tensor
) -> Tensor | None:
    """Sums are in fixed point with multipliers of 21 bits, as in LiteRT's fastest kernels."""
    first, second, output = layer.first, layer.inputs[1], layer.output
    if (
        inner.operation not in ("Add", "Sub")
        or inner.activation
        or not second
        or second.axis is not None
    ):
        return None
    a = first.scale / output.scale
    b = second.scale / output.scale * (1 if inner.operation == "Add" else -1)
    shift = min(21 - math.frexp(max(a, abs(b)))[1], 22)
    if shift < 1 or not all(t.dtype.name in EIGHT_BITS for t in (x, y)):
        return None
    apply = lowering.apply
    a, b = (round(float(np.float32(ratio)) * 2**shift) for ratio in (a, b))
    terms = (apply("Mul", lowering.cast(t, np.int32), n) for t, n in ((x, a), (y, b)))
    offset = (2 * output.zero_point + 1 << shift - 1) - a * first.zero_point - b * second.zero_point
    low, high = (bound << shift for bound in layer.bounds)
    total = apply(
        "Minimum", apply("Maximum", apply("Add", apply("Add", *terms), offset), low), high
    )
    return lowering.cast(apply("ShiftRight", lowering.cast(total, np.uint32), shift), output.dtype)


@_exact.register
def _mean(
    inner: Reduce | GlobalPooling, layer: Quantised, lowering: Lowering, x: Tensor, *axes: Tensor
) -> Tensor | None:
    if inner.function not in ("Mean", "Sum"):
        return None
    summing = replace(inner, function="Sum")
    total = summing.lower(
        lowering, lowering.cast(x, "float32" if x.size < 2**16 else "int32"), *axes
    )
    count = x.size // max(total.size, 1)
    total = lowering.cast(lowering.apply("Sub", total, layer.first.zero_point * count), FLOAT32)
    factor = (
        layer.first.scale / layer.output.scale / (max(count, 1) if inner.function == "Mean" else 1)
    )
    return layer.stored(lowering, lowering.apply("Mul", total, factor))


@_exact.register
def _average(inner: Pooling2d, layer: Quantised, lowering: Lowering, x: Tensor) -> Tensor | None:
    if inner.pool != "Average" or x.rank != 4 or inner.padding_method == "Total":
        return None
    image = channels_last(x, inner.layout)
    travels, channels = inner.travels(image), image.shape[3]
    padded = inner.padding_method == "IgnoreValue"
    counts = [travel.counts(n, padded) for travel, n in zip(travels, image.shape[1:], strict=False)]
    window, sides = as_window(
        [t.overhanging(n) for t, n in zip(travels, image.shape[1:], strict=False)]
    )
    ones = Tensor.of(1, np.int8).broadcast((channels, *window.kernel, 1))
    summing = primitives.IntegerConvolution(window, channels, layer.first.zero_point, 0)
    total = plain_sums(
        lowering, summing, image, lowering.dense(ones), (x.shape[0], *sides, channels)
    )
    factors = layer.first.scale / layer.output.scale / np.maximum(np.outer(*counts), 1)
    factors = Tensor.of(factors[..., np.newaxis] * _AWAY_FROM_ZERO, FLOAT32)
    steps = lowering.apply("Mul", lowering.cast(total, FLOAT32), factors)
    y = layer.stored(lowering, steps, layer.output.zero_point * _AWAY_FROM_ZERO)
    return from_channels_last(y, inner.layout)


@_exact.register
def _resize(
    inner: Resize, layer: Quantised, lowering: Lowering, x: Tensor, *sizes: Tensor | None
) -> Tensor | None:
    stretches = inner.stretches(lowering, x, *sizes)
    if inner.coordinates == "tf_crop_and_resize" or layer.bounds != limits(
        np.dtype(layer.output.dtype)
    ):
        return None
    ratio = layer.first.scale / layer.output.scale
    steps = lowering.apply("Mul", lowering.cast(x, FLOAT32), ratio)
    offset = layer.output.zero_point - layer.first.zero_point * ratio + _UPWARDS
    return inner.resized(
        lowering, lowering.apply("Add", steps, offset), stretches, layer.output.dtype
    )


@_exact.register
def _softmax(inner: Softmax, layer: Quantised, lowering: Lowering, x: Tensor) -> Tensor | None:
    """Each exponential is a fixed-point entry for the distance below the largest."""
    apply, axes, slope = lowering.apply, inner.axes(x), layer.first.scale * inner.beta
    one = 2**30 // max(math.prod(x.shape[axis] for axis in axes), 1)
    if not 0 < slope < math.inf:
        return None
    below = lowering.cast(
        apply("Sub", collapse(lowering, x, axes, primitives.Reduce("Max")), x), np.uint8
    )
    powers = look_up(
        lowering, Tensor.of(np.rint(np.exp(-slope * np.arange(256)) * one), np.int32), below
    )
    total = lowering.cast(collapse(lowering, powers, axes, primitives.Reduce("Sum")), FLOAT32)
    if inner.log:
        drop = apply("Mul", lowering.cast(below, FLOAT32), slope)
        drop = apply("Add", drop, apply("Log", apply("Div", total, one)))
        return layer.stored(lowering, apply("Mul", drop, -1 / layer.output.scale))
    share = apply("Div", 1 / layer.output.scale, total)
    return layer.stored(lowering, apply("Mul", lowering.cast(powers, FLOAT32), share))


@_exact.register
def _unit_length(inner: L2Normalization, layer: Quantised, lowering: Lowering, x: Tensor) -> Tensor:
    apply = lowering.apply
    axis = channel_axis(x, inner.layout) if inner.axis is None else x.axis(inner.axis)
    whole = centred(lowering, x, layer.first.zero_point, "int32")
    total = collapse(lowering, apply("Square", whole), [axis], primitives.Reduce("Sum"))
    floor = max(inner.eps / layer.first.scale**2, 1)
    length = apply("Sqrt", apply("Maximum", lowering.cast(total, FLOAT32), floor))
    share = apply("Div", 1 / layer.output.scale, length)
    return layer.stored(lowering, apply("Mul", lowering.cast(whole, FLOAT32), share))
