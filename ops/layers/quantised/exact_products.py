"""Convolutions, matrix products and averages between 8-bit tensors."""

from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.functions import cast
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.layers.convolutions import Convolution
from edgepool.ops.layers.products import FullyConnected, MatMul
from edgepool.ops.layers.quantised.exact import Scales, exact
from edgepool.ops.layers.quantised.integer import (
    EIGHT_BITS,
    IntegerSummation,
    Requantisation,
    plain_sums,
)
from edgepool.ops.layers.transposed import TransposeConvolution
from edgepool.ops.layers.windows import Pooling2d, as_window, channels_last, from_channels_last

_AWAY_FROM_ZERO = 1 + 2**-20
"""An average often lies halfway between integers. This rounds it away from zero, as LiteRT does."""


def _summation(
    scales: Scales, weights: Tensor, bias: Tensor | None, axis: int
) -> IntegerSummation | None:
    """None unless the weights have 8 bits, with a scale that is shared or lies along `axis`."""
    own = scales.inputs[1]
    if own is None or own.dtype not in EIGHT_BITS or (bias and not bias.is_constant):
        return None
    if own.axis is not None and (
        weights.axis(own.axis) != weights.axis(axis) or len(own.scales) != weights.shape[axis]
    ):
        return None
    sum_scale = np.float32(scales.first.scale) * own.arrays()[0]
    whole = np.zeros(())
    if bias is not None:
        scale, zero = scales.inputs[2].arrays() if scales.inputs[2] else (np.ones(()), np.zeros(()))
        if bias.rank > 1 or len({bias.size, scale.size, sum_scale.size} - {1}) > 1:
            return None
        whole = np.rint(
            (bias.array.astype(np.float64) - zero)
            * np.where(scale == sum_scale, 1, scale / sum_scale.astype(float))
        )
    if not (np.abs(whole) <= 2**31).all():
        return None
    factor = Tensor.of(sum_scale / np.float32(scales.output.scale))
    finish = Requantisation(
        Tensor.of(cast(whole, np.dtype(np.int32))), factor, scales.output, scales.bounds
    )
    return IntegerSummation(Tensor.of(scales.first.arrays()[1]), Tensor.of(own.arrays()[1]), finish)


@exact.register
def _convolution(
    layer: Convolution,
    scales: Scales,
    lowering: Lowering,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    shape: Tensor | None = None,
) -> Tensor | None:
    layer = layer.sized(lowering, shape) if isinstance(layer, TransposeConvolution) else layer
    layer.check_per_channel(weights, bias)
    summation = _summation(scales, weights, bias, layer.output_axis)
    if summation is None or layer.activation or (layer.output_axis and layer.groups > 1):
        return None
    if isinstance(layer, TransposeConvolution) and np.ptp(summation.weight_zeros.array):
        return None
    return layer.summed(lowering, x, weights, summation)


@exact.register
def _matmul(
    layer: MatMul, scales: Scales, lowering: Lowering, a: Tensor, b: Tensor
) -> Tensor | None:
    axis = -2 if layer.transpose_b else -1
    summation = _summation(scales, b, None, axis) if b.rank > 1 else None
    return summation.multiply(lowering, layer, a, b) if summation else None


@exact.register
def _fully_connected(
    layer: FullyConnected,
    scales: Scales,
    lowering: Lowering,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
) -> Tensor | None:
    rows, axis = layer.rows(lowering, x, weights), int(not layer.transpose_weights)
    summation = _summation(scales, weights, bias, axis)
    if not summation or layer.activation or (bias and bias.size not in (1, weights.shape[axis])):
        return None
    if summation.finish and not weights.is_constant:  # LiteRT gives these to its older kernel.
        summation = replace(summation, finish=replace(summation.finish, rounds_twice=True))
    return summation.multiply(lowering, MatMul(transpose_b=layer.transpose_weights), rows, weights)


@exact.register
def _average(layer: Pooling2d, scales: Scales, lowering: Lowering, x: Tensor) -> Tensor | None:
    """The sums are a depthwise convolution by ones."""
    if layer.pool != "Average" or x.rank != 4 or layer.padding_method == "Total":
        return None
    image = channels_last(x, layer.layout)
    axes, channels = list(zip(layer.travels(image), image.shape[1:3], strict=True)), image.shape[3]
    counts = [travel.counts(side, layer.padding_method == "IgnoreValue") for travel, side in axes]
    window, sides = as_window(*[travel.overhanging(side) for travel, side in axes])
    ones = lowering.dense(Tensor.of(1, np.int8).broadcast((channels, *window.kernel, 1)))
    summing = primitives.IntegerConvolution(window, channels, scales.first.zero_point, 0)
    total = plain_sums(lowering, summing, image, ones, (x.shape[0], *sides, channels))
    factors = Tensor.of(scales.ratio / np.maximum(np.outer(*counts), 1)[..., np.newaxis], FLOAT32)
    levels = lowering.apply("Mul", lowering.cast(total, FLOAT32), factors)
    levels = lowering.apply("Add", levels, scales.output.zero_point)
    unshifted = replace(scales, output=replace(scales.output, zero_points=(0,)))
    return from_channels_last(unshifted.stored(lowering, levels, _AWAY_FROM_ZERO), layer.layout)
