"""Convolutions over any number of spatial axes, each as one two-dimensional primitive."""

from collections.abc import Sequence
from typing import Protocol

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.primitives import Function, Window
from edgepool.ops.compiler.tensor import FLOAT32, Shape, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.base import Layer, Layout, is_plain_vector, layer, require_floats
from edgepool.ops.layers.elementwise import Activation, activate
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.windows import (
    Padding,
    Travel,
    as_window,
    channels_last,
    from_channels_last,
    slide,
)


class Summation(Protocol):
    """The arithmetic of a convolution, apart from its geometry."""

    @property
    def input_zero(self) -> Tensor: ...

    @property
    def weight_zero(self) -> Tensor: ...

    def convolve(
        self, lowering: Lowering, x: Tensor, kernel: Tensor, window: Window, groups: int, to: Shape
    ) -> Tensor:
        """The kernel may hold each group's output channels several times over: see `repeated`."""


@immutable
class FloatSummation:
    input_zero: Tensor
    weight_zero: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None

    def convolve(
        self, lowering: Lowering, x: Tensor, kernel: Tensor, window: Window, groups: int, to: Shape
    ) -> Tensor:
        zeros = Tensor.neutral(0, x.dtype, to[-1])
        bias, last = self.bias or zeros, self.activation
        if x.dtype == FLOAT32 and is_plain_vector(bias, zeros.info):
            functions = (Function(last.function, last.a, last.b),) if last else ()
            fused = primitives.Convolution(functions, window, groups)
            return lowering.emit(fused, [x, kernel, bias], to)
        y = lowering.emit(primitives.Convolution((), window, groups), [x, kernel, zeros], to)
        if self.bias is not None:
            y = lowering.apply("Add", y, repeated(lowering, self.bias, groups, to[-1]))
        return activate(lowering, y, last)


def repeated(lowering: Lowering, vector: Tensor, groups: int, length: int) -> Tensor:
    """One value, or one for each output channel, stretched to `length` group by group."""
    if vector.size == 1:
        return vector.viewed((1,)).broadcast((length,))
    each = vector.size // groups
    spread = vector.viewed((groups, 1, each)).broadcast((groups, length // vector.size, each))
    return lowering.reshape(spread, (length,))


def convolve(
    lowering: Lowering,
    x: Tensor,
    kernel: Tensor,
    travels: Sequence[Travel],
    groups: int,
    summation: Summation,
) -> Tensor:
    """Takes channels last. Beyond two spatial axes, the first is folded into the channels."""
    shape = (x.shape[0], *(travel.stops for travel in travels), kernel.shape[0])
    if len(travels) <= 2:
        if x.rank < 4:
            x, kernel = (t.viewed((t.shape[0], 1, *t.shape[1:])) for t in (x, kernel))
        window, sides = as_window(*travels)
        to = (shape[0], *sides, shape[-1])
        y = summation.convolve(lowering, lowering.dense(x), kernel, window, groups, to)
        return y.viewed(shape)
    first, (batch, _, *others, channels) = travels[0], x.shape
    x = framed(lowering, x, {1: (first.before, first.after)}, summation.input_zero)
    x = first.taps(x.viewed((*x.shape[:-1], groups, channels // groups)), 1).moved(-1, -2)
    x = lowering.reshape(x, (batch * first.stops, *others, first.kernel * channels))
    depth = first.kernel * kernel.shape[-1]
    kernel = lowering.reshape(kernel.moved(1, -2), (shape[-1], *kernel.shape[2:-1], depth))
    return convolve(lowering, x, kernel, travels[1:], groups, summation).viewed(shape)


@layer
class Convolution(Layer):
    """Weights are [out, in / groups, h, w] for NCHW, and [out, h, w, in / groups] for NHWC."""

    strides: Shape = ()
    dilations: Shape = ()
    padding: Padding = ()
    groups: int = 1
    layout: Layout = "NCHW"
    activation: Activation | None = None

    def lower(
        self, lowering: Lowering, x: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        require_floats(x, weights)
        self.check_per_channel(weights, bias)
        zero = Tensor.neutral(0, x.dtype, 1).viewed(())
        return self.summed(lowering, x, weights, FloatSummation(zero, zero, bias, self.activation))

    def summed(
        self, lowering: Lowering, x: Tensor, weights: Tensor, summation: Summation
    ) -> Tensor:
        image, kernel = channels_last(x, self.layout), self.kernel(lowering, weights)
        fits = kernel.size and kernel.rank == x.rank and self.groups > 0
        fits = fits and kernel.shape[-1] * self.groups == image.shape[-1]
        if not fits or kernel.shape[0] % self.groups:
            raise ShapeError(
                f"weights {list(weights.shape)} in {self.groups} group(s) "
                f"do not suit the {self.layout} input {list(x.shape)}"
            )
        return from_channels_last(self.slid(lowering, image, kernel, summation), self.layout)

    def kernel(self, lowering: Lowering, weights: Tensor) -> Tensor:
        """The weights as [out, ..., in / groups]."""
        return channels_last(weights, self.layout)

    def slid(self, lowering: Lowering, x: Tensor, kernel: Tensor, summation: Summation) -> Tensor:
        travels = slide(
            x.shape[1:-1], kernel.shape[1:-1], self.strides, self.dilations, self.padding
        )
        return convolve(lowering, x, kernel, travels, self.groups, summation)

    @property
    def output_axis(self) -> int:
        """The axis of the weights that has the output channels."""
        return 0

    def check_per_channel(self, weights: Tensor, vector: Tensor | None) -> None:
        outputs = weights.shape[weights.axis(self.output_axis)]
        outputs *= self.groups if self.output_axis else 1
        if vector is not None and vector.shape != (outputs,):
            raise ShapeError(f"{describe(vector)} is not one value for each of {outputs} channels")
