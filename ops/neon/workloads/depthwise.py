"""Depthwise convolution."""

import numpy as np

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Op
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.neon.jit.arguments import Depthwise, Depthwises, Destination
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Floats
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.copying import copy_call
from edgepool.ops.neon.workloads.elementwise import finish
from edgepool.ops.neon.workloads.gemm import integer_finish
from edgepool.ops.neon.workloads.layout import ceil_div, evened, filled, longs
from edgepool.ops.neon.workloads.packing import Form, bias_and_scale
from edgepool.ops.runtime.cores import cache_bytes

MOST_TAPS = 256
"""Up to here, a sum of products of bytes is exact in float32."""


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
        ending, scale = integer_finish(primitive), op.inputs[3].array
    else:
        zeros, ending, scale = (0, 0), finish(primitive.activations), bias.array
    lanes, taps = instruction_set().lanes, weights.size // channels
    form = Form(taps, 1, channels, most_vectors=1)

    def pack(values: Array) -> Array:
        return form.pack(
            values.reshape(1, channels, taps).swapaxes(1, 2).astype(np.float32) - zeros[1]
        )

    tops = np.arange(y.shape[1])[:, None] * window.strides[0] - window.before[0]
    lines = tops + np.arange(window.kernel[0]) * window.dilations[0]
    starts = lines % ring_lines * width * pixel_bytes
    first = Depthwise(
        source,
        pixel_bytes,
        width,
        longs(np.where((lines >= 0) & (lines < height), starts, -1)),
        y.shape[1],
        y.shape[2],
        window.before[1],
        window.dilations[1],
        channels,
        Floats(builder.packed(weights, (form, zeros[1]), pack)),
        Bytes(bias_and_scale(bias.array, scale, [lanes] * ceil_div(channels, lanes))),
        Bytes(filled(width * pixel_bytes // x.dtype.itemsize, zeros[0], x.dtype)),
        zeros[0],
        target,
        *ending[:3],
    )
    code = kernel("depthwise.lines", *window.kernel, window.strides[1], x.dtype.name, y.dtype.name)
    return Depthwises(
        code, first, window.kernel[0], taps, height * width * pixel_bytes, y.shape[1], ending
    )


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
