"""Pooling in two passes: down the window into a padded line, then along that line."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from edgepool.ops.neon.arguments import Pooling
from edgepool.ops.neon.kernels.maths import power
from edgepool.ops.neon.kernels.simd import Cell, intrinsic, steps
from edgepool.ops.neon.kernels.tiling import ceil_div, share
from edgepool.ops.neon.kernels.value import LANES, Value, as_type, fma, operate
from edgepool.ops.neon.kernels.vectors import load, load_every, pointer_to, splat, store, sweep
from edgepool.ops.neon.memory import Bytes


def _response(x: Value, base: Value, beta: float, given: Any) -> Value:
    if beta == 1:
        return x / base
    root = operate("sqrt", base)
    if beta in (0.5, 0.75):
        return x / (root if beta == 0.5 else root * operate("sqrt", root))
    return x * power(base, as_type(-given, base.kind))


def pool(function: str, element: str, step: int, beta: float, blanks: int) -> Callable[..., None]:
    """`step` is between a run's windows: 1, 2, or 0 for any. `blanks` if a window may be empty."""
    lowest = -math.inf if element == "float32" else np.iinfo(element).min
    neutral = lowest if function == "Max" else 0
    lanes = LANES * 4 // np.dtype(element).itemsize

    def combined(total: Value, x: Value) -> Value:
        return operate("maximum" if function == "Max" else "add", total, x)

    @intrinsic
    def down(p: Pooling, source: Value, taps: Value, buffer: Value, slot: Value) -> None:
        g = p.geometry
        length, start = g.width * g.channels, g.left * g.channels
        line, x = pointer_to(buffer, element) + slot * p.padded, pointer_to(p.x, element) + source
        for first, count in ((0, start), (start + length, p.padded - start - length)):
            for at in steps(0, count, lanes):
                store(line + first + at, splat(neutral, element, lanes), count - at)
        for at, count in sweep(length, 2 * lanes):
            total = Cell(splat(neutral, element, 2 * lanes))
            for tap in steps(0, taps):
                seen = load(x + (tap * g.dilation_y * length + at), count, 2 * lanes)
                squares = function in ("L2", "Response")
                total.value = (
                    fma(seen, seen, total.value) if squares else combined(total.value, seen)
                )
            store(line + start + at, total.value, count)

    def finished(p: Pooling, total: Value, y: Value, line: Value, at: Value, count: Any) -> Value:
        if function == "Response":
            x = load(pointer_to(p.x, element) + (line * p.runs * p.run + at), count)
            return _response(x, fma(total, p.alpha, p.k), beta, p.beta)
        if function == "Max" and not blanks:
            return total
        shares = load(p.column_shares + at, count) * p.line_shares[y]
        if function == "Max":
            return operate("where", shares > 0, total, 0)
        return total * shares if function == "Average" else operate("sqrt", total * shares)

    @intrinsic
    def along(p: Pooling, line: Value, y: Value, buffer: Value, slot: Value) -> None:
        g = p.geometry
        stride: Any = step or g.stride_x
        out = pointer_to(p.out, element) + line * p.runs * p.run
        for run in steps(0, p.runs):
            start = pointer_to(buffer, element) + (slot * p.padded + run * g.stride_x * g.channels)
            for at, count in sweep(p.run):
                seen = None if step else count  # The line has room for whole vectors.
                total = Cell(load_every(start + at * stride, stride, seen))
                for tap in steps(1, g.kernel_width):
                    source = start + (at * stride + tap * g.dilation_x * g.channels)
                    total.value = combined(total.value, load_every(source, stride, seen))
                place = run * p.run + at
                store(out + place, finished(p, total.value, y, line, place, count), count)

    def kernel(p: Pooling, part: int, scratch: Bytes) -> None:
        g, lines = p.geometry, share(part, p.lines_per_part, p.lines)
        start = part * p.lines_per_part
        image, y = divmod(start, g.out_height)
        first_y = y
        for line in lines:
            top = y * g.stride_y - g.top
            first, last = 0, g.kernel_height
            if top < 0 or top + (last - 1) * g.dilation_y >= g.height:
                first = max(ceil_div(-top, g.dilation_y), 0)
                last = min(ceil_div(g.height - top, g.dilation_y), last)
            source = (image * g.height + top + first * g.dilation_y) * g.width * g.channels
            down(p, source, last - first, scratch, line - start)
            image, y = (image, y + 1) if y + 1 < g.out_height else (image + 1, 0)
        y = first_y
        for line in lines:
            along(p, line, y, scratch, line - start)
            y = y + 1 if y + 1 < g.out_height else 0

    return kernel
