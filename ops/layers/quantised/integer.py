"""Exact products of 8-bit tensors."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, derived, describe
from edgepool.ops.compiler.primitives import Pair, Window
from edgepool.ops.compiler.tensor import FLOAT32, Shape, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.convolutions import Convolution, FloatSummation, repeated
from edgepool.ops.layers.products import MatMul
from edgepool.ops.layers.quantised.quantisation import Quantisation

EIGHT_BITS = ("int8", "uint8")
_EXACT_DEPTH = 256
"""Up to this many products of 9-bit numbers add up exactly in float32, in any order."""


@immutable
class Requantisation:
    """From int32 sums to 8 bits. The bias and the scale are constants, for all or by channel.

    LiteRT's fixed-point kernels round twice: after a multiplier from 0.5 to 1, and after a shift.
    That comes to adding half a unit of the first rounding before a single one.
    """

    bias: Tensor
    scale: Tensor
    output: Quantisation
    bounds: Pair
    rounds_twice: bool = False

    def apply(self, lowering: Lowering, total: Tensor, groups: int = 1) -> Tensor:
        """Requantises sums that `IntegerConvolution` could not requantise as it stored them."""
        bias, scale = (
            repeated(lowering, x, groups, total.shape[-1]) for x in (self.bias, self.scale)
        )
        total = lowering.cast(lowering.apply("Add", total, bias), FLOAT32)
        if self.rounds_twice:
            multiplier, shift = np.frexp(scale.array)
            total = lowering.apply("Add", total, Tensor.of(0.5 / multiplier * (shift < 0), FLOAT32))
        return self.output.stored(lowering, total, scale, self.bounds)


@immutable
class IntegerSummation:
    """There is one zero point for the input, and one or one a channel for the weights."""

    input_zero: Tensor
    weight_zeros: Tensor
    finish: Requantisation | None = None

    @property
    def weight_zero(self) -> Tensor:
        if (zero := _uniform(self.weight_zeros)) is None:
            raise ShapeError("the weights must share one constant zero point")
        return Tensor.of(zero, self.weight_zeros.dtype)

    def convolve(
        self, lowering: Lowering, x: Tensor, kernel: Tensor, window: Window, groups: int, to: Shape
    ) -> Tensor:
        if x.dtype.name not in EIGHT_BITS or kernel.dtype.name not in EIGHT_BITS:
            raise ShapeError(f"it takes 8-bit integers, not {describe(x)} and {describe(kernel)}")
        zeros = repeated(lowering, self.weight_zeros, groups, to[-1])
        if not (kernel.is_constant and zeros.is_constant):
            total = self._in_floats(lowering, x, kernel, zeros, window, groups, to)
            return self._finished(lowering, total, groups)
        shift = 128 * (kernel.dtype == np.uint8)
        kernel = derived(kernel, "signed", _signed) if shift else kernel
        offsets = zeros.array.astype(np.int32) - shift
        known = self.input_zero.scalar
        plain = primitives.IntegerConvolution(window, groups, int(known or 0), int(offsets[0]))
        if known is not None and not np.ptp(offsets) and (finish := self.finish):
            low, high = finish.bounds
            whole = replace(plain, output_zero=finish.output.zero_point, low=low, high=high)
            vectors = (repeated(lowering, v, groups, to[-1]) for v in (finish.bias, finish.scale))
            inputs = [x, kernel, *map(lowering.dense, vectors)]
            return lowering.emit(whole, inputs, to, finish.output.dtype)
        total = _sums(lowering, plain, x, kernel, offsets, to)
        if known is None:  # sum((x - zero) * w) = sum(x * w) - zero * sum(w)
            weight = _window_sums(lowering, plain, x.shape, kernel, offsets, to)
            share = lowering.apply("Mul", weight, lowering.cast(self.input_zero, np.int32))
            total = lowering.apply("Sub", total, share)
        return self._finished(lowering, total, groups)

    def multiply(self, lowering: Lowering, product: MatMul, a: Tensor, b: Tensor) -> Tensor:
        a, b = product.oriented(a, b)
        if b.rank == 2 and b.is_constant and b.size and a.size and self.input_zero.size == 1:
            (depth, width), height = b.shape, math.prod(a.shape[:-1])
            if a.shape[-1] != depth or self.weight_zeros.size not in (1, width):
                raise ShapeError(f"{describe(a)} cannot be multiplied by {describe(b)}")
            rows = lowering.dense(a).viewed((1, 1, height, depth))
            kernel = b.permuted((1, 0)).viewed((width, 1, 1, depth))
            y = self.convolve(lowering, rows, kernel, Window((1, 1)), 1, (1, 1, height, width))
            return y.viewed((*a.shape[:-1], width))
        return self._in_runs(lowering, a, b)

    def _in_runs(self, lowering: Lowering, a: Tensor, b: Tensor) -> Tensor:
        """A product of two tensors that are data, in runs short enough to be exact in float32."""
        by_row = self.input_zero.rank == 1 and a.rank > 1
        zero = self.input_zero.viewed((self.input_zero.size, 1)) if by_row else self.input_zero
        a, b = centred(lowering, a, zero), centred(lowering, b, self.weight_zeros)
        inner, depth, total = max(b.rank - 2, 0), a.shape[-1], None
        if b.shape[inner] != depth:
            raise ShapeError(f"{describe(a)} cannot be multiplied by {describe(b)}")
        for start in range(0, max(depth, 1), _EXACT_DEPTH):
            part = range(depth)[start : start + _EXACT_DEPTH]
            some = MatMul().lower(lowering, a.sliced(a.rank - 1, part), b.sliced(inner, part))
            some = lowering.cast(some, np.int32)
            total = some if total is None else lowering.apply("Add", total, some)
        assert total is not None
        return self._finished(lowering, total.viewed(total.shape or (1,)), 1).viewed(total.shape)

    def _in_floats(
        self,
        lowering: Lowering,
        x: Tensor,
        kernel: Tensor,
        zeros: Tensor,
        window: Window,
        groups: int,
        to: Shape,
    ) -> Tensor:
        """For weights that are data, which cannot be packed. These floats hold the sums exactly."""
        dtype = "float32" if kernel.size // to[-1] <= _EXACT_DEPTH else "float64"
        x = centred(lowering, x, self.input_zero, dtype)
        kernel = centred(lowering, kernel, zeros.viewed((to[-1], 1, 1, 1)), dtype)
        zero = Tensor.of(0, dtype)
        y = FloatSummation(zero, zero).convolve(
            lowering, lowering.dense(x), kernel, window, groups, to
        )
        return lowering.cast(lowering.apply("Round", y), np.int32)

    def _finished(self, lowering: Lowering, total: Tensor, groups: int) -> Tensor:
        return total if self.finish is None else self.finish.apply(lowering, total, groups)


def centred(lowering: Lowering, x: Tensor, zero: Tensor | int, dtype: str = "float32") -> Tensor:
    offset = lowering.cast(zero if isinstance(zero, Tensor) else Tensor.of(zero), dtype)
    y = lowering.cast(x, dtype)
    return y if offset.scalar == 0 else lowering.apply("Sub", y, offset.broadcast(x.shape))


def plain_sums(
    lowering: Lowering,
    primitive: primitives.IntegerConvolution,
    x: Tensor,
    kernel: Tensor,
    to: Shape,
) -> Tensor:
    neutral = Tensor.of(np.zeros(to[-1], np.int32)), Tensor.of(np.ones(to[-1], FLOAT32))
    return lowering.emit(primitive, [lowering.dense(x), kernel, *neutral], to, np.int32)


def _signed(kernel: Tensor) -> Tensor:
    return Tensor.of((kernel.array ^ 128).view(np.int8))


def _depth_sums(kernel: Tensor) -> Tensor:
    return Tensor.of(kernel.array.sum(3, np.int32))


def _uniform(values: Tensor) -> int | None:
    is_uniform = values.is_constant and values.size and values.array.min() == values.array.max()
    return int(values.array.min()) if is_uniform else None


def _sums(
    lowering: Lowering,
    primitive: primitives.IntegerConvolution,
    x: Tensor,
    kernel: Tensor,
    offsets: np.ndarray,
    to: Shape,
) -> Tensor:
    """int32 sums. A channel with another zero point is corrected by the sum of its inputs."""
    total = plain_sums(lowering, primitive, x, kernel, to)
    if not np.ptp(offsets):
        return total
    groups = primitive.groups
    ones = Tensor.of(np.ones((groups, *kernel.shape[1:]), np.int8))
    counting = primitives.IntegerConvolution(primitive.window, groups, primitive.input_zero, 0)
    inputs = plain_sums(lowering, counting, x, ones, (*to[:-1], groups))
    excess = Tensor.of((offsets - offsets[0]).reshape(groups, -1))
    error = lowering.apply("Mul", inputs.viewed((*inputs.shape, 1)), excess)
    return lowering.apply("Sub", total, lowering.reshape(error, to))


def _window_sums(
    lowering: Lowering,
    primitive: primitives.IntegerConvolution,
    shape: Shape,
    kernel: Tensor,
    offsets: np.ndarray,
    to: Shape,
) -> Tensor:
    """The sum of the centred weights that lie over the input, at each output."""
    window = primitive.window
    by_tap = (
        derived(kernel, "depth sums", _depth_sums).array - offsets[:, None, None] * kernel.shape[3]
    )
    if not any(window.before + window.after):
        return Tensor.of(by_tap.sum((1, 2)), np.int32)
    inside = []
    for axis in (0, 1):
        starts = np.arange(to[axis + 1]) * window.strides[axis] - window.before[axis]
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        inside.append(((places >= 0) & (places < shape[axis + 1])).astype(np.int32))
    return Tensor.of(np.einsum("yi,xj,cij->yxc", *inside, by_tap, optimize=True), np.int32)


@layer
class IntegerProduct(Layer):
    """The int32 sums of a product of 8-bit tensors, each less its zero point."""

    product: Convolution | MatMul

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        input_zero: Tensor | None = None,
        weight_zero: Tensor | None = None,
    ) -> Tensor:
        zeros = [
            Tensor.of(0, of.dtype) if zero is None else zero.viewed(()) if zero.size == 1 else zero
            for zero, of in ((input_zero, x), (weight_zero, weights))
        ]
        if (zeros[0].dtype, zeros[1].dtype) != (x.dtype, weights.dtype):
            raise ShapeError("a zero point must have the type of its tensor")
        if isinstance(self.product, MatMul):
            return IntegerSummation(zeros[0], zeros[1]).multiply(lowering, self.product, x, weights)
        self.product.check_per_channel(weights, zeros[1] if zeros[1].rank else None)
        summation = IntegerSummation(lowering.reshape(zeros[0], ()), zeros[1])
        return self.product.summed(lowering, x, weights, summation)
