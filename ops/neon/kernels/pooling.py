"""Pooling in two passes: down the window into a padded line, then along that line.

A block is a few short lines, or a piece of a long one, so that the passes meet in the first-level
cache and memory is read and written steadily.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from edgepool.ops.immutable import immutable
from edgepool.ops.neon.jit.arguments import Geometry, PoolingArguments
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, either, intrinsic, loop
from edgepool.ops.neon.jit.value import (
    LANES,
    Scalar,
    Value,
    as_type,
    clamp,
    convert,
    element_type,
    fma,
    lanes_of,
    operate,
)
from edgepool.ops.neon.jit.vectors import (
    load,
    load_every,
    pointer_to,
    prefetch,
    splat,
    store,
    sweep,
)
from edgepool.ops.neon.kernels.maths import power
from edgepool.ops.neon.kernels.tiling import ceil_div, share

_BYTES_AHEAD = 8192


def _taps(known: int, first: int, count: Scalar) -> Iterable[Any]:
    return range(first, known) if known else loop(first, count)


@immutable
class _Passes:
    """The two passes for one variant. `height`, `width` and `stride` are 0 unless small.

    `stride` is the distance between the windows of adjacent outputs.

    `uneven` says that windows differ in what they count, or for `Max` that some are empty.
    """

    function: str
    element: str
    height: int
    width: int
    stride: int
    beta: float
    uneven: int

    @property
    def summed(self) -> str:
        """The type of the padded line. Halves are summed in float32."""
        return "float32" if self.function == "Average" else self.element

    def down(
        self,
        p: PoolingArguments,
        source: Value,
        taps: Value,
        left: Value,
        right: Value,
        line: Value,
    ) -> None:
        """Fills `line` from the input's pixels `left` to `right`, which may lie in the padding."""
        g, size = p.geometry, np.dtype(self.summed).itemsize
        lowest = -math.inf if self.element.startswith("float") else np.iinfo(self.element).min
        lanes = LANES * 4 // size
        blank = splat(lowest if self.function == "Max" else 0, self.summed, lanes)
        start, stop = (clamp(as_type(edge, left.kind), left, right) for edge in (0, g.width))
        x = pointer_to(p.x, self.element) + (source + start * g.channels)
        line, apart = pointer_to(line, self.summed), g.dilation_y * g.width * g.channels
        for first, last in ((left, start), (stop, right)):
            for at in loop((first - left) * g.channels, (last - left) * g.channels, lanes):
                store(line + at, blank, (last - left) * g.channels - at)
        line += (start - left) * g.channels
        for is_whole in either(taps >= self.height) if self.height else (False,):
            for at, count in sweep((stop - start) * g.channels, lanes):
                total = Cell(self._term(load(x + at, count, lanes)) if is_whole else blank)
                for tap in _taps(self.height * is_whole, is_whole, taps):
                    seen = load(x + (tap * apart + at), count, lanes)
                    total.value = self._combined(total.value, self._term(seen))
                for newest in self._lines_to_fetch(g):
                    prefetch(x + ((taps - newest) * apart + at + _BYTES_AHEAD // size))
                store(line + at, total.value, count)

    def along(
        self, p: PoolingArguments, index: Value, y: Value, first: Value, pixels: Value, line: Value
    ) -> None:
        """Writes some pixels of the output line `index`, which is line `y` of its image."""
        g, stride = p.geometry, self.stride or p.geometry.stride_x
        runs = operate("where", p.by_pixel > 0, pixels, 1)
        length = operate("where", p.by_pixel > 0, 1, pixels) * g.channels
        whole_lines, apart = index * g.out_width * g.channels, g.dilation_x * g.channels
        line_share, lanes = p.line_shares[y], lanes_of(self.summed)
        # The line is padded, so it needs no mask, unless its stale values could overflow a half.
        is_padded = self.stride and (self.function, self.element) != ("Average", "float16")
        for run in loop(0, runs):
            start = pointer_to(line, self.summed) + run * g.stride_x * g.channels
            place = (first + run) * g.channels
            out = pointer_to(p.out, self.element) + (whole_lines + place)
            for at, count in sweep(length, lanes):
                seen = None if is_padded else count
                total = Cell(load_every(start + at * stride, stride, seen))
                for tap in _taps(self.width, 1, g.kernel_width):
                    more = load_every(start + (at * stride + tap * apart), stride, seen)
                    total.value = self._combined(total.value, more)
                if self.function == "Response":
                    x = pointer_to(p.x, self.element) + (whole_lines + place + at)
                    prefetch(
                        x
                        + ((g.kernel_height - 1 - g.top) * g.width * g.channels + _BYTES_AHEAD // 4)
                    )
                    result = self._response(p, load(x, count), fma(total.value, p.alpha, p.k))
                else:
                    shares = (
                        load(p.column_shares + (place + at), count, lanes)
                        if self.uneven
                        else p.share
                    )
                    result = self._pooled(total.value, line_share * shares)
                prefetch(out + (at + _BYTES_AHEAD // 4))
                store(out + at, result, count)

    def _lines_to_fetch(self, g: Geometry) -> tuple[Any, ...]:
        """Which lines to prefetch, counted from the window's last.

        `Response` prefetches in its slower second pass instead.
        """
        return () if self.function == "Response" else (1, operate("minimum", 2, g.stride_y))

    def _term(self, x: Value) -> Value:
        x = convert(x, element_type(self.summed))
        return x * x if self.function in ("L2", "Response") else x

    def _combined(self, total: Value, x: Value) -> Value:
        return operate("maximum" if self.function == "Max" else "add", total, x)

    def _pooled(self, total: Value, share: Value) -> Value:
        if self.function == "Max":
            return operate("where", share > 0, total, 0) if self.uneven else total
        return total * share if self.function == "Average" else operate("sqrt", total * share)

    def _response(self, p: PoolingArguments, x: Value, base: Value) -> Value:
        if self.beta == 1:
            return x / base
        if self.beta in (0.5, 0.75):
            root = operate("sqrt", base)
            return x / (root if self.beta == 0.5 else root * operate("sqrt", root))
        return x * power(base, as_type(-p.beta, base.kind))


def pool(*variant: Any) -> Callable[..., None]:
    passes = _Passes(*variant)
    down = intrinsic(lambda *arguments: passes.down(*arguments))
    along = intrinsic(lambda *arguments: passes.along(*arguments))

    def kernel(p: PoolingArguments, part: int, scratch: Bytes) -> None:
        g = p.geometry
        for block in share(part, p.blocks_per_part, p.blocks):
            group, piece = divmod(block, ceil_div(g.out_width, p.pixels_per_block))
            lines, first = share(group, p.lines_per_block, p.lines), piece * p.pixels_per_block
            pixels, left = min(p.pixels_per_block, g.out_width - first), first * g.stride_x - g.left
            right = left + (pixels - 1) * g.stride_x + (g.kernel_width - 1) * g.dilation_x + 1
            image, y = divmod(lines.start, g.out_height)
            for line in lines:
                top, low, high = y * g.stride_y - g.top, 0, g.kernel_height
                if top < 0 or top + (high - 1) * g.dilation_y >= g.height:
                    low = max(ceil_div(-top, g.dilation_y), 0)
                    high = min(ceil_div(g.height - top, g.dilation_y), high)
                source = (image * g.height + top + low * g.dilation_y) * g.width * g.channels
                down(p, source, high - low, left, right, scratch + (line - lines.start) * p.pitch)
                image, y = (image, y + 1) if y + 1 < g.out_height else (image + 1, 0)
            y = lines.start % g.out_height
            for line in lines:
                along(p, line, y, first, pixels, scratch + (line - lines.start) * p.pitch)
                y = y + 1 if y + 1 < g.out_height else 0

    return kernel
