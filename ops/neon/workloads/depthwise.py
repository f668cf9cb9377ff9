"""Depthwise convolution."""

import numpy as np

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Op, Window
from edgepool.ops.compiler.tensor import FLOAT16, Array, Shape, memoised, type_name
from edgepool.ops.neon.jit.arguments import Depthwise, Depthwises, Destination
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Floats, Longs
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.copying import copy_call
from edgepool.ops.neon.workloads.elementwise import finish
from edgepool.ops.neon.workloads.integer_gemm import integer_finish
from edgepool.ops.neon.workloads.layout import ceil_div, evened, padding
from edgepool.ops.neon.workloads.packing import Form, padded_vector
from edgepool.ops.runtime.cores import cache_bytes

MOST_TAPS = 256
"""Up to here, a sum of products of bytes is exact in float32."""

_SQUARES = [(side, side, stride) for side in (3, 5, 7) for stride in (1, 2)]
_LONG_SIDES = (3, 5, 7, 9, 11, 15, 31)
INTEGER_WINDOWS: tuple[Shape, ...] = (*_SQUARES[:4], (1, 3, 1), (3, 1, 1))
FLOAT_WINDOWS = (*_SQUARES, *((1, n, 1) for n in _LONG_SIDES), *((n, 1, 1) for n in _LONG_SIDES))
"""The heights, widths and strides that have kernels of their own."""

ANY_WINDOW = (0, 0, 0)


def is_depthwise(op: Op) -> bool:
    primitive = op.primitive
    if not isinstance(primitive, Convolution | IntegerConvolution):
        return False
    x, weights = op.inputs[:2]
    fits = weights.is_constant and weights.size // weights.shape[0] <= MOST_TAPS
    return fits and 1 < primitive.groups == x.shape[3]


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
    primitive, (x, weights, bias), y = op.primitive, op.inputs[:3], op.output
    assert isinstance(primitive, Convolution | IntegerConvolution)
    window, (_, height, width, _), channels = primitive.window, x.shape, y.shape[3]
    if isinstance(primitive, IntegerConvolution):
        zeros = primitive.input_zero, primitive.weight_zero
        ending, windows = integer_finish(primitive), INTEGER_WINDOWS
        biases = _by_vector(bias.array, op.inputs[3].array)
    else:
        zeros, ending, windows = (0, 0), finish(primitive.activations, y.dtype), FLOAT_WINDOWS
        key = "depthwise", y.dtype.char
        biases = builder.packed(bias, key, lambda b: _by_vector(*[b.astype(y.dtype)] * 2))
    taps = weights.size // channels
    form = Form(taps, 1, channels, "halves" if y.dtype == FLOAT16 else "floats", 1)

    def pack(values: Array) -> Array:
        return form.pack(
            values.reshape(1, channels, taps).swapaxes(1, 2).astype(np.float32) - zeros[1]
        )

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
        Floats(builder.packed(weights, (form, zeros[1]), pack)),
        Bytes(biases),
        Bytes(padding(width * pixel_bytes, zeros[0])),
        zeros[0],
        target,
        ending.low,
        ending.high,
        ending.zero,
    )
    own = *window.kernel, window.strides[1]
    types = type_name(x.dtype), type_name(y.dtype)
    code = kernel("depthwise.lines", *(own if own in windows else ANY_WINDOW), *types)
    return Depthwises(code, first, height * width * pixel_bytes, y.shape[1], ending)


def _by_vector(bias: Array, scale: Array) -> Array:
    lanes = instruction_set().lanes
    both = [padded_vector(x).view(np.int32).reshape(-1, lanes) for x in (bias, scale)]
    return np.concatenate(both, axis=1)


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
    target = builder.target(3 if y.dtype.kind == "f" else None)
    whole = plan(builder, builder.op, source, channels * size, x.shape[1], target)
    cached = cache_bytes(2) // (8 * x.shape[2] * channels * size)
    each = evened(height, min(cached, builder.per_part(images * height, width * channels)))
    arguments = whole._replace(lines_per_part=each)
    return [*calls, Call(kernel("depthwise.convolve"), arguments, images * ceil_div(height, each))]
