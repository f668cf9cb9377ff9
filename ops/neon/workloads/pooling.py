"""Pooling and local response normalisation."""

import itertools

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.primitives import Window
from edgepool.ops.compiler.tensor import Array, Shape, memoised, type_name
from edgepool.ops.neon.jit.arguments import Geometry, PoolingArguments
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Floats
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import aligned, ceil_div, evened, geometry
from edgepool.ops.runtime.backend import ALIGNMENT

_BLOCK_BYTES = 4096
_WIDE_PIXEL = 64
_ROOTED_BETAS = (0.5, 0.75, 1.0)
_ANY, _SMALL, _BYTES = (0, 0), [(2, 2), (3, 3)], ["int8", "uint8"]
VARIANTS = frozenset(
    (function, element, *sides, stride, beta, uneven)
    for choices in [
        (["Max", "Average"], ["float16"], [_ANY, *_SMALL], [1], [0.0], [0]),
        (["Max", "Average"], ["float16"], [_ANY], [0, 1], [0.0], [1]),
        (["Max"], ["float32", *_BYTES], [_ANY, *_SMALL], [1, 2], [0.0], [0]),
        (["Max"], ["float32"], [(5, 5), (1, 2), (1, 3)], [1], [0.0], [0]),
        (["Average", "L2"], ["float32"], [_ANY, *_SMALL], [1, 2], [0.0], [0]),
        (["Average"], ["float32"], [(3, 3)], [1, 2], [0.0], [1]),
        (["Response"], ["float32"], [(1, 5), (5, 1), (3, 3), (5, 5)], [1], [0.75], [0]),
        (["Response"], ["float32"], [_ANY], [1], [0.0, *_ROOTED_BETAS], [0]),
        (["Max"], ["float32", *_BYTES], [_ANY], [0, 1], [0.0], [1]),
        (["Average", "L2"], ["float32"], [_ANY], [0, 1], [0.0], [1]),
    ]
    for function, element, sides, stride, beta, uneven in itertools.product(*choices)
)
"""The kernels that exist. Those with `_ANY` and a last 1 take any window, and others are faster."""


@memoised
def _shares(
    primitive: primitives.Pooling, window: Window, axis: int, side: int, outputs: int
) -> Array:
    """For each window along an axis, one over what it counts, or 0 if it misses the input."""
    before, dilation = window.before[axis], window.dilations[axis]
    starts = np.arange(outputs) * window.strides[axis] - before

    def within(low: int, high: int) -> Array:
        first, last = (
            np.clip(-((starts - edge) // dilation), 0, window.kernel[axis]) for edge in (low, high)
        )
        return np.asarray(last - first)

    inside = within(0, side)
    counted = within(-before, side + window.after[axis]) if primitive.counts_padding else inside
    return np.where(inside > 0, 1 / np.maximum(counted, 1), 0).astype(np.float32)


def _geometry(x: Shape, y: Shape, window: Window) -> tuple[Geometry, Window]:
    """The window's geometry. One line of many channels is treated as an image of one channel."""
    is_line = x[1] == y[1] == window.kernel[0] == 1 and not window.before[0] + window.after[0]
    if is_line and x[3] >= _WIDE_PIXEL:
        x, y = (x[0], *x[2:], 1), (y[0], *y[2:], 1)
        pairs = window.kernel, (1, window.strides[1]), window.dilations, window.before, window.after
        window = Window(*((pair[1], pair[0]) for pair in pairs))
    return geometry(x, y, window), window


def pooling(builder: WorkloadBuilder, primitive: primitives.Pooling) -> list[Call]:
    x, y = builder.op.inputs[0], builder.op.output
    g, window = _geometry(x.shape, y.shape, primitive.window)
    size = 4 if primitive.function == "Average" else x.dtype.itemsize
    pixel_bytes, span = g.channels * size, (g.kernel_width - 1) * g.dilation_x + 1
    most = max(_BLOCK_BYTES // pixel_bytes, 2 * span) // g.stride_x
    pixels = evened(g.out_width, most, ceil_div(ALIGNMENT, pixel_bytes))
    pitch = aligned(((pixels - 1) * g.stride_x + span) * pixel_bytes) + 2 * ALIGNMENT
    lines = x.shape[0] * g.out_height
    together = max(_BLOCK_BYTES // pitch, 1) if pixels == g.out_width else 1
    blocks = ceil_div(lines, together) * ceil_div(g.out_width, pixels)
    each = builder.per_part(blocks, together * pitch // 4)
    by_pixel = g.stride_x > 1 and g.channels > 1
    line_shares = _shares(primitive, window, 0, g.height, g.out_height)
    column_shares = _shares(primitive, window, 1, g.width, g.out_width)
    if primitive.function == "Max":
        uneven = not (line_shares.all() and column_shares.all())
    else:
        uneven = primitive.function != "Response" and bool(np.ptp(column_shares))
    stride = 1 if by_pixel else g.stride_x
    beta = float(primitive.beta) if primitive.beta in _ROOTED_BETAS else 0.0
    choices = itertools.product((window.kernel, _ANY), (stride, 0), (int(uneven), 1))
    kind = primitive.function, type_name(x.dtype)
    variant = next(v for s, n, u in choices if (v := (*kind, *s, n, beta, u)) in VARIANTS)
    arguments = PoolingArguments(
        g,
        builder.input(0),
        builder.output(),
        lines,
        together,
        pixels,
        blocks,
        each,
        pitch,
        by_pixel,
        float(column_shares[0]),
        Floats(line_shares),
        Floats(np.repeat(column_shares, g.channels * variant[-1])),
        primitive.k,
        primitive.alpha,
        primitive.beta,
    )
    code = kernel("pooling.pool", *variant)
    return [Call(code, arguments, ceil_div(blocks, each), together * pitch)]
