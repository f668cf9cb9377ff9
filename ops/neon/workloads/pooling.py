"""Pooling and local response normalisation."""

import numpy as np

from edgepool.ops import primitives
from edgepool.ops.neon.arguments import Pooling
from edgepool.ops.neon.calls import Call
from edgepool.ops.neon.library import kernel
from edgepool.ops.neon.machine import cache_bytes, instruction_set
from edgepool.ops.neon.memory import Floats
from edgepool.ops.neon.workloads.site import Site, ceil_div, geometry, round_up
from edgepool.ops.primitives import Window
from edgepool.ops.tensor import Array

_LONGEST_UNROLLED, _MOST_FETCHED = 5, 4
_ROOTED_BETAS = (0.5, 0.75, 1.0)


def _shares(
    primitive: primitives.Pooling, window: Window, axis: int, side: int, outputs: int
) -> Array:
    """For each window along an axis, one over what it counts, or 0 if it misses the input."""
    before, step = window.before[axis], window.dilations[axis]
    starts = np.arange(outputs) * window.strides[axis] - before

    def within(low: int, high: int) -> Array:
        first, last = (
            np.clip(-((starts - edge) // step), 0, window.kernel[axis]) for edge in (low, high)
        )
        return np.asarray(last - first)

    inside = within(0, side)
    counted = within(-before, side + window.after[axis]) if primitive.counts_padding else inside
    return np.where(inside > 0, 1 / np.maximum(counted, 1), 0).astype(np.float32)


def pooling(site: Site, primitive: primitives.Pooling) -> list[Call]:
    x, y, window = site.step.inputs[0].shape, site.step.output.shape, primitive.window
    dtype, lanes = site.step.output.dtype, instruction_set().lanes
    if (
        x[1] == y[1] == window.kernel[0] == 1
        and not window.before[0]
        and not window.after[0]
        and x[3] >= 4 * lanes
    ):
        # One long line of wide pixels is better seen as many lines, each of one pixel's channels.
        x, y = (x[0], *x[2:], 1), (y[0], *y[2:], 1)
        window = Window(
            *(
                pair[::-1]
                for pair in (
                    window.kernel,
                    (1, window.strides[1]),
                    window.dilations,
                    window.before,
                    window.after,
                )
            )
        )
    g = geometry(x, y, window)
    runs, step = (1, g.stride_x) if g.stride_x == 1 or g.channels == 1 else (g.out_width, 1)
    reach = (g.out_width - 1) * g.stride_x + (g.kernel_width - 1) * g.dilation_x + 1
    padded = max(reach, g.left + g.width) * g.channels
    pitch = round_up(padded + 2 * lanes, lanes)
    lines = x[0] * g.out_height
    each = min(
        site.per_part(lines, padded), max(cache_bytes(1) // (4 * padded * dtype.itemsize), 1)
    )
    shares = [_shares(primitive, window, axis, x[1 + axis], y[1 + axis]) for axis in (0, 1)]
    arguments = Pooling(
        g,
        site.input(0),
        site.output(),
        lines,
        each,
        padded,
        pitch,
        min(g.stride_y * g.stride_x, _MOST_FETCHED),
        runs,
        g.out_width * g.channels // runs,
        Floats(shares[0]),
        Floats(np.repeat(shares[1], g.channels)),
        primitive.k,
        primitive.alpha,
        primitive.beta,
    )
    beta = float(primitive.beta) if primitive.beta in _ROOTED_BETAS else 0.0
    blanks = primitive.function == "Max" and not all(share.all() for share in shares)
    code = kernel(
        "pooling.pool",
        primitive.function,
        dtype.name,
        *(n * (n <= _LONGEST_UNROLLED) for n in window.kernel),
        step * (step <= 2),
        beta,
        int(blanks),
    )
    return [Call(code, arguments, ceil_div(lines, each), each * pitch * dtype.itemsize)]
