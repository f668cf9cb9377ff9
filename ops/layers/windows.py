"""Layers that slide a window over one or two spatial axes."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from edgepool.ops import primitives
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, Layout, layer, require_floats
from edgepool.ops.layers.elementwise import Activation, activate
from edgepool.ops.lowering import Lowering, describe
from edgepool.ops.primitives import Pair, Pooling, Window
from edgepool.ops.tensor import Shape, Tensor, checked_size

Padding: TypeAlias = tuple[Pair, ...] | Literal["SameUpper", "SameLower"]
"""(before, after) for each spatial axis, or enough to give `ceil(side / stride)` outputs."""


def slide(
    sides: Shape,
    kernel: Shape,
    strides: Shape,
    dilations: Shape,
    padding: Padding,
    ceiling: bool = False,
) -> tuple[Window, Pair]:
    """The window, and the output's height and width. One spatial axis counts as the width."""
    count = len(sides)
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = ((0, 0),) * count if isinstance(padding, str) or not padding else padding
    if any(len(values) != count for values in (kernel, strides, dilations, pads)):
        raise ShapeError(f"the window does not have the input's {count} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(min(pad) for pad in pads) < 0:
        raise ShapeError("kernel sides, strides and dilations must be positive, and pads from 0")
    axes = [(1, 1, 1, 0, 0, 1)] * (2 - count)
    for side, k, stride, dilation, (before, after) in zip(
        sides, kernel, strides, dilations, pads, strict=True
    ):
        span = (k - 1) * dilation + 1
        if isinstance(padding, str):
            total = max((-(-side // stride) - 1) * stride + span - side, 0)
            before = total // 2 if padding == "SameUpper" else total - total // 2
            after = total - before
        room = checked_size([side + before + after]) - span
        size = (-(-room // stride) if ceiling else room // stride) + 1
        if ceiling and (size - 1) * stride >= side + before:
            size -= 1
        if size < 1 or not side:
            raise ShapeError(f"a window of {span} does not fit in a side of {side} and its padding")
        checked_size([max(stride, dilation, span)])
        axes.append((k, stride, dilation, before, after, size))
    *window, output = zip(*axes, strict=True)
    return Window(*window), output


def as_image(x: Tensor, layout: Layout) -> Tensor:
    """The view [batch, height, width, channels]."""
    if x.rank not in (3, 4):
        raise ShapeError(f"it takes one or two spatial axes, not {describe(x)}")
    x = x.moved(1, -1) if layout == "NCHW" else x
    return x if x.rank == 4 else x.viewed((x.shape[0], 1, *x.shape[1:]))


def from_image(y: Tensor, rank: int, layout: Layout) -> Tensor:
    y = y if rank == 4 else y.viewed((y.shape[0], *y.shape[2:]))
    return y.moved(-1, 1) if layout == "NCHW" else y


def pool(lowering: Lowering, image: Tensor, pooling: Pooling, sides: Sequence[int]) -> Tensor:
    """Pools an NHWC view in the layout that it already has in memory."""
    batch, height, width, channels = image.shape
    planar = image.moved(-1, 1)
    if planar.is_dense and not image.is_dense:
        planes = planar.viewed((batch * channels, height, width, 1))
        pooled = lowering.emit(pooling, [planes], (batch * channels, *sides, 1))
        return pooled.viewed((batch, channels, *sides)).moved(1, -1)
    return lowering.emit(pooling, [lowering.dense(image)], (batch, *sides, channels))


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
        image, kernel = as_image(x, self.layout), as_image(weights, self.layout)
        outputs, inputs = kernel.shape[0], kernel.shape[3]
        fits = weights.size and weights.rank == x.rank and inputs * self.groups == image.shape[3]
        if not fits or outputs % self.groups:
            raise ShapeError(
                f"weights {list(weights.shape)} in {self.groups} group(s) "
                f"do not suit the {self.layout} input {list(x.shape)}"
            )
        if bias is not None and bias.shape != (outputs,):
            raise ShapeError(f"the bias is {describe(bias)}, for {outputs} output channels")
        spatial = slice(5 - x.rank, 3)
        window, sides = slide(
            image.shape[spatial], kernel.shape[spatial], self.strides, self.dilations, self.padding
        )
        y = lowering.emit(
            primitives.Convolution((), window, self.groups),
            [lowering.dense(image), kernel, Tensor.of(np.zeros(outputs, x.dtype))],
            (image.shape[0], *sides, outputs),
        )
        y = y if bias is None else lowering.apply("Add", y, bias)
        return from_image(activate(lowering, y, self.activation), x.rank, self.layout)


@layer
class Pooling2d(Layer):
    """`IgnoreValue` counts padding in an average, and `Exclude` does not."""

    pool: Literal["Max", "Average", "L2"]
    kernel: Shape
    strides: Shape = ()
    dilations: Shape = ()
    padding: Padding = ()
    rounding: Literal["Floor", "Ceiling"] = "Floor"
    padding_method: Literal["Exclude", "IgnoreValue"] = "Exclude"
    layout: Layout = "NCHW"

    def lower(self, lowering: Lowering, x: Tensor) -> Tensor:
        if self.pool != "Max":
            require_floats(x)
        image = as_image(x, self.layout)
        ceiling = self.rounding == "Ceiling"
        window, sides = slide(
            image.shape[5 - x.rank : 3],
            self.kernel,
            self.strides,
            self.dilations,
            self.padding,
            ceiling,
        )
        pooling = Pooling(self.pool, window, self.padding_method == "IgnoreValue")
        return from_image(pool(lowering, image, pooling, sides), x.rank, self.layout)
