"""Pooling in two passes: down the window into a padded line, then along that line."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from edgepool.ops.neon.arguments import Pooling
from edgepool.ops.neon.kernels.maths import power
from edgepool.ops.neon.kernels.simd import Cell, either, intrinsic, steps
from edgepool.ops.neon.kernels.tiling import ceil_div, share
from edgepool.ops.neon.kernels.value import LANES, Value, as_type, fma, operate
from edgepool.ops.neon.kernels.vectors import (
    load,
    load_every,
    pointer_to,
    prefetch,
    splat,
    store,
    sweep,
)
from edgepool.ops.neon.memory import Bytes


def _response(x: Value, base: Value, beta: float, given: Any) -> Value:
    if beta == 1:
        return x / base
    root = operate("sqrt", base)
    if beta in (0.5, 0.75):
        return x / (root if beta == 0.5 else root * operate("sqrt", root))
    return x * power(base, as_type(-given, base.kind))


def _taps(known: int, first: int, count: Value) -> Iterable[Any]:
    return range(first, known) if known else steps(first, count)


def pool(
    function: str, element: str, height: int, width: int, step: int, beta: float, blanks: int
) -> Callable[..., None]:
    """The window's sides, and the `step` between a run's windows, are each given if small and are
    otherwise 0. `blanks` says that a window may be empty."""
    lowest = -math.inf if element == "float32" else np.iinfo(element).min
    neutral = lowest if function == "Max" else 0
    lanes = LANES * 4 // np.dtype(element).itemsize

    def combined(total: Value, x: Value) -> Value:
        return operate("maximum" if function == "Max" else "add", total, x)

    def term(x: Value) -> Value:
        return x * x if function in ("L2", "Response") else x

    @intrinsic
    def down(p: Pooling, source: Value, taps: Value, buffer: Value, slot: Value) -> None:
        g = p.geometry
        length, start = g.width * g.channels, g.left * g.channels
        line, x = pointer_to(buffer, element) + slot * p.pitch, pointer_to(p.x, element) + source
        for first, count in ((0, start), (start + length, p.padded - start - length)):
            for at in steps(0, count, lanes):
                store(line + first + at, splat(neutral, element, lanes), count - at)
        for is_whole in either(taps >= height) if height else (False,):
            for at, count in sweep(length, lanes):
                blank = splat(neutral, element, lanes)
                total = Cell(term(load(x + at, count, lanes)) if is_whole else blank)
                for tap in _taps(height * is_whole, is_whole, taps):
                    seen = load(x + (tap * g.dilation_y * length + at), count, lanes)
                    total.value = combined(total.value, term(seen))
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
    def along(p: Pooling, line: Value, y: Value, buffer: Value, slot: Value, ahead: Value) -> None:
        """Meanwhile fetches the input from `ahead` on, in step with the output."""
        g = p.geometry
        stride: Any = step or g.stride_x
        out = pointer_to(p.out, element) + line * p.runs * p.run
        for run in steps(0, p.runs):
            start = pointer_to(buffer, element) + (slot * p.pitch + run * g.stride_x * g.channels)
            for at, count in sweep(p.run):
                place, seen = run * p.run + at, None if step else count  # The line has spare room.
                for share_of_input in steps(0, p.shrinkage):
                    prefetch(
                        pointer_to(p.x, element)
                        + (ahead + place * p.shrinkage + share_of_input * LANES)
                    )
                total = Cell(load_every(start + at * stride, stride, seen))
                for tap in _taps(width, 1, g.kernel_width):
                    source = start + (at * stride + tap * g.dilation_x * g.channels)
                    total.value = combined(total.value, load_every(source, stride, seen))
                store(out + place, finished(p, total.value, y, line, place, count), count)

    def kernel(p: Pooling, part: int, scratch: Bytes) -> None:
        g, lines = p.geometry, share(part, p.lines_per_part, p.lines)
        start, length, ahead = part * p.lines_per_part, g.width * g.channels, 0
        image, y = divmod(start, g.out_height)
        first_y = y
        for line in lines:
            top = y * g.stride_y - g.top
            first, last = 0, g.kernel_height
            if top < 0 or top + (last - 1) * g.dilation_y >= g.height:
                first = max(ceil_div(-top, g.dilation_y), 0)
                last = min(ceil_div(g.height - top, g.dilation_y), last)
            source = (image * g.height + top + first * g.dilation_y) * length
            down(p, source, last - first, scratch, line - start)
            ahead = source + (last - first) * length
            image, y = (image, y + 1) if y + 1 < g.out_height else (image + 1, 0)
        y = first_y
        for line in lines:
            along(p, line, y, scratch, line - start, ahead)
            ahead += g.stride_y * length
            y = y + 1 if y + 1 < g.out_height else 0

    return kernel
