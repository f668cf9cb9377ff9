"""Resizes RGB photos along one axis. The weights are whole numbers that sum to 2 ** 22."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.arguments import Resampling
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, intrinsic, loop
from edgepool.ops.neon.jit.value import LANES, Value, clamp, convert, operate, shuffle, whole
from edgepool.ops.neon.jit.vectors import load, splat, store, sweep

_WEIGHT_BITS = 22
_LINES = 4
"""So many lines share each weight that is loaded."""


def _half(lanes: int) -> Cell:
    return Cell(splat(1 << (_WEIGHT_BITS - 1), "int32", lanes))


def _rounded(total: Cell) -> Value:
    return convert(clamp(total.value >> _WEIGHT_BITS, 0, 255), types.uint8)


@intrinsic
def _across(r: Resampling) -> None:
    """Each pixel is loaded with the byte after it. The last line stands in for those past it."""
    for first in loop(0, r.total, _LINES):
        lines = [operate("minimum", first + n, r.total - 1) for n in range(_LINES)]
        for index in loop(0, r.entries):
            totals, start = [_half(4) for _ in lines], convert(r.places[index], types.int64)
            for tap in loop(0, r.taps):
                weight = whole(r.weights[index * r.taps + tap])
                for line, total in zip(lines, totals, strict=True):
                    pixel = load(r.x + (line * r.length + start + tap) * 3, lanes=4)
                    total.value += convert(pixel, types.int32) * weight
            for line, total in zip(lines, totals, strict=True):
                out, pixel = r.out + (line * r.entries + index) * 3, _rounded(total)
                store(out, shuffle(pixel, pixel, [0, 1]))
                store(out + 2, shuffle(pixel, pixel, [2]))


@intrinsic
def _down(r: Resampling) -> None:
    for index in loop(0, r.entries):
        start = convert(r.places[index], types.int64)
        for at, count in sweep(r.inner, 4 * LANES):
            total = _half(4 * LANES)
            for tap in loop(0, r.taps):
                values = load(r.x + ((start + tap) * r.inner + at), count, 4 * LANES)
                total.value += convert(values, types.int32) * whole(r.weights[index * r.taps + tap])
            store(r.out + (index * r.inner + at), _rounded(total), count)


def resize() -> Callable[..., None]:
    """Along each of `total` lines if `inner` is one pixel, and else from line to line.

    `places` has only the first tap of each entry, since the others follow it.
    """

    def kernel(r: Resampling, part: int, scratch: Bytes) -> None:
        if r.inner == 3:
            _across(r)
        else:
            _down(r)

    return kernel
