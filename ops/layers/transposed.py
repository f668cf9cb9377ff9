"""Transposed convolution, as a plain one for each phase of the stride."""

import math
from dataclasses import replace

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Shape, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import layer
from edgepool.ops.layers.convolutions import Convolution, Summation, convolve
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.windows import Travel, channels_last


@layer
class TransposeConvolution(Convolution):
    """Weights are [in, out / groups, h, w] for NCHW, and [out, h, w, in / groups] for NHWC.

    `padding` is cropped from the result, and `extra` is added at its end. With `sides`, as much is
    cropped as gives those, and `padding` only says at which end an odd element goes.
    """

    extra: Shape = ()
    sides: Shape = ()

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        shape: Tensor | None = None,
    ) -> Tensor:
        return Convolution.lower(self.sized(lowering, shape), lowering, x, weights, bias)

    def sized(self, lowering: Lowering, shape: Tensor | None) -> "TransposeConvolution":
        """With the `sides` of an NHWC shape that came as an input."""
        return self if shape is None else replace(self, sides=tuple(lowering.integers(shape)[1:-1]))

    @property
    def output_axis(self) -> int:
        return int(self.layout == "NCHW")

    def kernel(self, lowering: Lowering, weights: Tensor) -> Tensor:
        kernel = channels_last(weights, self.layout)
        if self.layout == "NHWC":
            return kernel
        inputs, *taps, each = kernel.shape
        grouped = lowering.reshape(
            kernel, (self.groups, inputs // max(self.groups, 1), *taps, each)
        )
        swapped = grouped.moved(-1, 1).moved(2, -1)
        return lowering.reshape(swapped, (self.groups * each, *swapped.shape[2:]))

    def slid(self, lowering: Lowering, x: Tensor, kernel: Tensor, summation: Summation) -> Tensor:
        """Each phase of the stride is a plain convolution, so no inserted zero is multiplied."""
        count = x.rank - 2
        strides, dilations = self.strides or (1,) * count, self.dilations or (1,) * count
        given = [self.extra, self.sides, () if isinstance(self.padding, str) else self.padding]
        if any(len(values) != count for values in (strides, dilations, *filter(None, given))):
            raise ShapeError(f"the window does not have the input's {count} spatial axes")
        if min(*strides, *dilations) < 1 or not x.size:
            raise ShapeError("strides and dilations must be positive, and the input not empty")
        travels, kept = [], []
        for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 1):
            span = (kernel.shape[axis] - 1) * dilation + 1
            start, length = self._crop(axis - 1, x.shape[axis], stride, span)
            taps, early = -(-span // stride), -(min(start, 0) // stride)
            kernel = _spread(lowering, kernel, axis, dilation, taps * stride, summation.weight_zero)
            stops = max(-(-(start + length) // stride), x.shape[axis])
            travels.append(
                Travel(taps, 1, 1, taps - 1 + early, stops - x.shape[axis], stops + early)
            )
            kept.append((start + early * stride, length))
        y = convolve(
            lowering, x, self._by_phase(lowering, kernel, strides), travels, self.groups, summation
        )
        y = y.viewed((*y.shape[:-1], self.groups, *strides, kernel.shape[0] // self.groups))
        interleaved = [i for axis in range(1, count + 1) for i in (axis, axis + count + 1)]
        sides = [travel.stops * stride for travel, stride in zip(travels, strides, strict=True)]
        y = lowering.dense(y.permuted((0, *interleaved, count + 1, y.rank - 1)))
        y = y.viewed((x.shape[0], *sides, kernel.shape[0]))
        for axis, (start, length) in enumerate(kept, 1):
            y = y.part(axis, start, length)
        return y

    def _crop(self, axis: int, side: int, stride: int, span: int) -> tuple[int, int]:
        """Where the output starts in the uncropped result, and how long it is."""
        whole = (side - 1) * stride + span + (self.extra[axis] if self.extra else 0)
        if self.sides or isinstance(self.padding, str):
            length = self.sides[axis] if self.sides else side * stride
            spare = max(whole - length, 0)
            start = spare // 2 if self.padding == "SameUpper" else spare - spare // 2
        else:
            start, after = self.padding[axis] if self.padding else (0, 0)
            length = whole - start - after
        if length < 1:
            raise ShapeError("the padding leaves nothing of the output")
        return start, length

    def _by_phase(self, lowering: Lowering, kernel: Tensor, strides: Shape) -> Tensor:
        """[groups * phases * out / groups, taps..., in], with the taps reversed."""
        outputs, *spans, inputs = kernel.shape
        taps = [span // stride for span, stride in zip(spans, strides, strict=True)]
        pairs = [n for pair in zip(taps, strides, strict=True) for n in pair]
        kernel = lowering.reshape(kernel, (self.groups, outputs // self.groups, *pairs, inputs))
        tap_axes = range(2, kernel.rank - 1, 2)
        for axis in tap_axes:
            kernel = kernel.sliced(axis, range(kernel.shape[axis])[::-1])
        order = (0, *(axis + 1 for axis in tap_axes), 1, *tap_axes, kernel.rank - 1)
        return lowering.reshape(
            kernel.permuted(order), (outputs * math.prod(strides), *taps, inputs)
        )


def _spread(
    lowering: Lowering, x: Tensor, axis: int, dilation: int, length: int, fill: Tensor
) -> Tensor:
    """An axis with gaps between its elements, cut or filled to `length`."""
    before, side, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    x = framed(lowering, x.viewed((*before, side, 1, *after)), {axis + 1: (0, dilation - 1)}, fill)
    x = lowering.reshape(x, (*before, side * dilation, *after))
    x = x.sliced(axis, range(min(length, side * dilation)))
    return framed(lowering, x, {axis: (0, length - x.shape[axis])}, fill)
