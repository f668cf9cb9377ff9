"""How layers are computed between 8-bit tensors.

Sums are exact, curves are tables, and what is left is single float32 operations, which round the
same way everywhere. So every machine gives the same bytes.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.primitives import Pair
from edgepool.ops.compiler.tensor import FLOAT32, Tensor, limits
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import Layer
from edgepool.ops.layers.elementwise import Activation, ElementwiseBinary, ElementwiseUnary
from edgepool.ops.layers.normalisation import L2Normalization, Softmax
from edgepool.ops.layers.quantised.integer import EIGHT_BITS, centred
from edgepool.ops.layers.quantised.quantisation import Quantisation, Quantize
from edgepool.ops.layers.reductions import GlobalPooling, Reduce, collapse
from edgepool.ops.layers.resizing import Resize
from edgepool.ops.layers.shapes import Identity

_UPWARDS = 2**-10
"""An interpolation often lies halfway between integers. This nudge rounds it up, as LiteRT does."""

_MULTIPLIER_BITS, _MAX_SHIFT = 21, 22


@immutable
class Scales:
    """The quantisation of a layer's tensors. `bounds` are the lowest and highest to store."""

    inputs: tuple[Quantisation | None, ...]
    output: Quantisation
    bounds: Pair

    @property
    def first(self) -> Quantisation:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def ratio(self) -> float:
        return self.first.scale / self.output.scale

    @property
    def clamps(self) -> bool:
        return self.bounds != limits(np.dtype(self.output.dtype))

    def stored(self, lowering: Lowering, x: Tensor, factor: Tensor | float) -> Tensor:
        return self.output.stored(lowering, lowering.cast(x, FLOAT32), factor, self.bounds)

    def real(self, lowering: Lowering, *inputs: Tensor | None) -> list[Tensor | None]:
        pairs = zip(inputs, self.inputs, strict=True)
        return [own.real(lowering, x) if x and own else x for x, own in pairs]

    def in_floats(self, lowering: Lowering, layer: Layer, *inputs: Tensor | None) -> Tensor:
        y = layer.lower(lowering, *self.real(lowering, *inputs))
        assert isinstance(y, Tensor)
        return self.stored(lowering, y, 1 / self.output.scale)


@functools.singledispatch
def exact(
    layer: Layer, scales: Scales, lowering: Lowering, *inputs: Tensor | None
) -> Tensor | None:
    """The layer's result, or None if it is to be computed on real values."""
    return None


def _look_up(lowering: Lowering, table: Tensor, x: Tensor) -> Tensor:
    """The entry of each byte of `x`, in the memory order that `x` has."""
    order = x.memory_order
    picks = lowering.dense(x.permuted(order))
    inputs = [table.viewed((1, 1, 256, 1)), picks.viewed((1, x.size))]
    found = lowering.emit(primitives.Gather(), inputs, (1, 1, x.size, 1))
    return found.viewed(picks.shape).unpermuted(order)


def _every_byte(like: Tensor) -> Tensor:
    return Tensor.of(np.arange(256, dtype=np.uint8).view(like.dtype))


def _table_behind(lowering: Lowering, y: Tensor, x: Tensor) -> Tensor | None:
    """The table that maps `x` to `y`, if the last op made `y` by looking `x` up in one."""
    if not lowering.ops or (last := lowering.ops[-1]).primitive != primitives.Gather():
        return None
    table, picks = last.inputs
    is_table = table.is_constant and table.shape == (1, 1, 256, 1)
    is_of_x = picks.storage is x.storage and picks.is_dense and picks.size == x.storage.size
    is_alike = (x.shape, x.strides, x.offset) == (y.shape, y.strides, y.offset)
    is_behind = is_table and is_of_x and is_alike and last.output.storage is y.storage
    return Tensor.of(table.array.reshape(256)) if is_behind else None


@exact.register
def _curve(
    layer: Activation | ElementwiseUnary, scales: Scales, lowering: Lowering, x: Tensor
) -> Tensor:
    return _look_up(lowering, scales.in_floats(lowering, layer, _every_byte(x)), x)


@exact.register
def _requantise(layer: Identity, scales: Scales, lowering: Lowering, x: Tensor) -> Tensor:
    before, after = scales.first, scales.output
    offset = limits(np.dtype(after.dtype))[0] - limits(x.dtype)[0]
    if before.scale != after.scale or before.zero_point + offset != after.zero_point:
        scale, zero = map(Tensor.of, after.arrays())
        y = Quantize().lower(lowering, before.real(lowering, x), scale, zero)
    elif offset:
        y = lowering.apply("Xor", lowering.cast(x, after.dtype), offset)
    else:
        y = x
    return lowering.apply("Clamp", y, *scales.bounds) if scales.clamps else y


@exact.register
def _binary(
    layer: ElementwiseBinary, scales: Scales, lowering: Lowering, x: Tensor, y: Tensor
) -> Tensor | None:
    """Sums are in fixed point with multipliers of 21 bits, as in LiteRT's fastest kernels."""
    apply, first, second = lowering.apply, scales.first, scales.inputs[1]
    if not second or second.axis is not None or second.dtype not in EIGHT_BITS or layer.activation:
        return None
    if curve := _table_behind(lowering, y, x):  # So x * sigmoid(x) is one table, with equal bytes.
        table = _binary(layer, scales, lowering, _every_byte(x), curve)
        return table and _look_up(lowering, table, x)
    if layer.operation == "SqDiff":  # As two operations, so that neither is fused with the other.
        difference = apply("Sub", first.real(lowering, x), second.real(lowering, y))
        return scales.stored(lowering, apply("Square", difference), 1 / scales.output.scale)
    if layer.operation == "Mul":
        product = apply(
            "Mul", centred(lowering, x, first.zero_point), centred(lowering, y, second.zero_point)
        )
        return scales.stored(lowering, product, scales.ratio * second.scale)
    ratios = scales.ratio, second.scale / scales.output.scale
    shift = min(_MULTIPLIER_BITS - math.frexp(max(ratios))[1], _MAX_SHIFT)
    if layer.operation not in ("Add", "Sub") or shift < 1:
        return None
    a, b = (round(float(np.float32(ratio)) * 2**shift) for ratio in ratios)
    b = b if layer.operation == "Add" else -b
    rounding = (2 * scales.output.zero_point + 1) << (shift - 1)
    offset = rounding - a * first.zero_point - b * second.zero_point
    total = apply("MulAdd", lowering.cast(x, np.int32), a, offset)
    total = apply("MulAdd", lowering.cast(y, np.int32), b, total)
    return lowering.cast(
        apply("Clamp", apply("ShiftRight", total, shift), *scales.bounds), scales.output.dtype
    )


@exact.register
def _mean(
    layer: Reduce | GlobalPooling, scales: Scales, lowering: Lowering, x: Tensor, *axes: Tensor
) -> Tensor | None:
    if layer.function not in ("Mean", "Sum"):
        return None
    total = replace(layer, function="Sum").lower(lowering, lowering.cast(x, np.int32), *axes)
    count = x.size // max(total.size, 1)
    offset = lowering.cast(Tensor.of(scales.first.zero_point * count), np.int32)
    divisor = max(count, 1) if layer.function == "Mean" else 1
    return scales.stored(lowering, lowering.apply("Sub", total, offset), scales.ratio / divisor)


@exact.register
def _resize(
    layer: Resize, scales: Scales, lowering: Lowering, x: Tensor, *sizes: Tensor | None
) -> Tensor | None:
    stretches = layer.stretches(lowering, x, *sizes)
    if layer.coordinates == "tf_crop_and_resize" or scales.clamps:
        return None
    offset = scales.output.zero_point - scales.first.zero_point * scales.ratio + _UPWARDS
    levels = lowering.apply("Mul", lowering.cast(x, FLOAT32), scales.ratio)
    levels = lowering.apply("Add", levels, offset)
    return layer.resized(lowering, levels, stretches, scales.output.dtype)


@exact.register
def _softmax(layer: Softmax, scales: Scales, lowering: Lowering, x: Tensor) -> Tensor | None:
    """Looks up each exponential in a fixed-point table, by its distance below the maximum."""
    apply, axes, slope = lowering.apply, layer.axes(x), scales.first.scale * layer.beta
    if not 0 < slope < math.inf:
        return None
    one = 2**30 // max(math.prod(x.shape[axis] for axis in axes), 1)
    largest = collapse(lowering, x, axes, primitives.Reduce("Max"))
    below = lowering.cast(apply("Sub", largest, x), np.uint8)
    table = Tensor.of(np.rint(np.exp(-slope * np.arange(256)) * one), np.int32)
    powers = _look_up(lowering, table, below)
    total = lowering.cast(collapse(lowering, powers, axes, primitives.Reduce("Sum")), FLOAT32)
    if not layer.log:
        return scales.stored(lowering, powers, apply("Div", 1 / scales.output.scale, total))
    drop = apply("Mul", lowering.cast(below, FLOAT32), slope)
    drop = apply("Add", drop, apply("Log", apply("Div", total, one)))
    return scales.stored(lowering, drop, -1 / scales.output.scale)


@exact.register
def _unit_length(layer: L2Normalization, scales: Scales, lowering: Lowering, x: Tensor) -> Tensor:
    apply = lowering.apply
    whole = centred(lowering, x, scales.first.zero_point, "int32")
    squares = lowering.cast(apply("Square", whole), np.int64)
    total = lowering.cast(
        collapse(lowering, squares, layer.axes(x), primitives.Reduce("Sum")), FLOAT32
    )
    length = apply("Sqrt", apply("Maximum", total, max(layer.eps / scales.first.scale**2, 1)))
    return scales.stored(lowering, whole, apply("Div", 1 / scales.output.scale, length))
