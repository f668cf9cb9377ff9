"""Depthwise convolution."""

from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Op, Window
from edgepool.ops.compiler.tensor import FLOAT16, Array, Shape, memoised, type_name
from edgepool.ops.neon.jit.arguments import Depthwise, Depthwises, Destination, Finish
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Code, Floats, Longs
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.microkernels import DEPTHWISE_ROWS, depthwise_channels
from edgepool.ops.neon.workloads.builder import WorkloadBuilder, residual_index
from edgepool.ops.neon.workloads.copying import copy_call
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.gemm import packed_bias
from edgepool.ops.neon.workloads.integer_packing import IntegerWeights
from edgepool.ops.neon.workloads.layout import ceil_div, evened, padding
from edgepool.ops.neon.workloads.packing import Form
from edgepool.ops.runtime.cores import cache_bytes

_MOST_FLOAT_TAPS = 256
_SQUARES = [(side, side, stride) for side in (3, 5, 7) for stride in (1, 2)]
_LONG_SIDES = (3, 5, 7, 9, 11, 15, 31)
INTEGER_WINDOWS: tuple[Shape, ...] = (*_SQUARES[:4], (1, 3, 1), (3, 1, 1))
FLOAT_WINDOWS = (*_SQUARES, *((1, n, 1) for n in _LONG_SIDES), *((n, 1, 1) for n in _LONG_SIDES))
"""The heights, widths and strides that have kernels of their own."""

ANY_WINDOW = (0, 0, 0)


class _Filters(NamedTuple):
    """A kernel and its packed constants, with the size of one channel's."""

    code: Code
    weights: Array
    biases: Array
    ending: Finish
    weight_bytes: int
    bias_bytes: int


def is_depthwise(op: Op) -> bool:
    primitive = op.primitive
    if not isinstance(primitive, Convolution | IntegerConvolution):
        return False
    x, weights = op.inputs[:2]
    fits = x.dtype.kind != "f" or weights.size // weights.shape[0] <= _MOST_FLOAT_TAPS
    return fits and weights.is_constant and 1 < primitive.groups == x.shape[3]


def plan(
    builder: WorkloadBuilder,
    op: Op,
    source: Bytes,
    pixel_bytes: int,
    ring_lines: int,
    target: Destination,
) -> Depthwises:
    """The arguments for an input with one channel for each output channel.

    The input's lines lie in a ring buffer of `ring_lines`, which may be the whole image.
    """
    primitive, x, y = op.primitive, op.inputs[0], op.output
    assert isinstance(primitive, Convolution | IntegerConvolution)
    window, (_, height, width, _), channels = primitive.window, x.shape, y.shape[3]
    own = *window.kernel, window.strides[1]
    if isinstance(primitive, IntegerConvolution):
        filters, zero = _integer_filters(builder, op, own), primitive.input_zero
    else:
        filters, zero = _float_filters(builder, op, primitive, own), 0
    code, weights, biases, ending, *sizes = filters
    first = Depthwise(
        source,
        pixel_bytes,
        width,
        _lines(window, height, y.shape[1], ring_lines, width * pixel_bytes),
        y.shape[1],
        y.shape[2],
        window.before[1],
        window.kernel[0],
        window.kernel[1],
        window.strides[1],
        window.dilations[1],
        channels,
        Floats(weights),
        Bytes(biases),
        Bytes(padding(width * pixel_bytes, zero)),
        target,
        ending.low,
        ending.high,
        ending.zero,
    )
    return Depthwises(code, first, height * width * pixel_bytes, y.shape[1], ending, *sizes)


def _float_filters(
    builder: WorkloadBuilder, op: Op, primitive: Convolution, own: Shape
) -> _Filters:
    (weights, bias), dtype, channels = op.inputs[1:3], op.output.dtype, op.output.shape[3]
    taps = weights.size // channels
    form = Form(taps, 1, channels, "halves" if dtype == FLOAT16 else "floats", 1)
    window = own if own in FLOAT_WINDOWS else ANY_WINDOW
    return _Filters(
        kernel("depthwise.lines", *window, type_name(dtype)),
        builder.packed(weights, form, lambda w: form.pack(w.reshape(1, -1, taps).swapaxes(1, 2))),
        packed_bias(builder, bias),
        finish(primitive.activations, dtype),
        taps * dtype.itemsize,
        dtype.itemsize,
    )


def _integer_filters(builder: WorkloadBuilder, op: Op, own: Shape) -> _Filters:
    weights = IntegerWeights(builder, op)
    method, order = weights.method(DEPTHWISE_ROWS), depthwise_channels(instruction_set())
    block = len(order)
    blocks = ceil_div(op.output.shape[3], block)
    window = own if own in INTEGER_WINDOWS else ANY_WINDOW
    packed = weights.for_depthwise(method, DEPTHWISE_ROWS[method.name], order)
    return _Filters(
        kernel("integer_depthwise.lines", *window, method.name, weights.element, weights.result),
        packed,
        weights.bias_and_scale(method, [block] * blocks).reshape(-1, block).take(order, 1),
        weights.finish,
        packed.nbytes // (blocks * block),
        8,
    )


@memoised
def _lines(window: Window, height: int, out_height: int, ring_lines: int, pitch: int) -> Longs:
    tops = np.arange(out_height)[:, None] * window.strides[0] - window.before[0]
    lines = tops + np.arange(window.kernel[0]) * window.dilations[0]
    return Longs(np.where((lines >= 0) & (lines < height), lines % ring_lines * pitch, -1))


def depthwise(builder: WorkloadBuilder) -> list[Call]:
    """With several outputs for each input channel, a copy repeats the channels first."""
    x, y, source, calls = builder.op.inputs[0], builder.op.output, builder.input(0), []
    (images, height, width, channels), size = y.shape, x.dtype.itemsize
    if (repeats := channels // x.shape[3]) > 1:
        once, source = source, builder.shared(x.size * repeats * size)
        calls = [
            copy_call(builder, (x.size, repeats), size, (once, (1, 0)), (source, (repeats, 1)))
        ]
    target = builder.target(residual_index(builder.op))
    whole = plan(builder, builder.op, source, channels * size, x.shape[1], target)
    cached = cache_bytes(2) // (8 * x.shape[2] * channels * size)
    each = evened(height, min(cached, builder.per_part(images * height, width * channels)))
    arguments = whole._replace(lines_per_part=each)
    return [*calls, Call(kernel("depthwise.convolve"), arguments, images * ceil_div(height, each))]
