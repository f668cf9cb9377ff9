"""Depthwise convolution on bytes: a block of channels slides along a line.

Each column of input pixels is loaded once, and arranged so that an instruction sums down it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from numba import types

from edgepool.ops.neon.jit.arguments import Depthwise
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, either, intrinsic, loop, when
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Value,
    at_most,
    call_llvm,
    convert,
    operate,
    shuffle,
)
from edgepool.ops.neon.jit.vectors import load, pointer_to, store
from edgepool.ops.neon.kernels import byte_products as products
from edgepool.ops.neon.kernels.quantised import joined, recast, requantised, split
from edgepool.ops.neon.microkernels import DEPTHWISE_ROWS, MICROKERNELS, depthwise_channels

_ORDER = depthwise_channels(ISA)
_CHANNELS = len(_ORDER)
_TAPS_KEPT = 9 if ISA.is_arm else 0
"""A window with up to this many taps keeps its weights in registers."""

_Terms = Sequence[tuple[Value, Value]]


def _zipped(a: Value, b: Value) -> Value:
    return shuffle(a, b, [at + second for at in _ORDER for second in (0, _CHANNELS)])


def _widened(pixel: Value) -> Value:
    """As int16. Without the fence LLVM would shuffle first, and across 128-bit lanes."""
    bits = recast(convert(pixel, types.int16), types.float32)
    return recast(call_llvm("llvm.arithmetic.fence", bits.kind, [bits], bits.kind), types.int16)


def _arranged(method: str, pixels: Sequence[Value]) -> Value:
    """The pixels that one instruction sums, with each channel's side by side.

    Where there are too few, the weights of the rest are zero.
    """
    if method == "sdot":
        a, b, c, d = [*pixels, *[pixels[-1]] * 3][:4]
        return _zipped(recast(_zipped(a, b), types.int16), recast(_zipped(c, d), types.int16))
    if method == "vpmaddwd":
        return _zipped(*map(_widened, (pixels[0], pixels[-1])))
    return pixels[0] if method == "smull" else convert(pixels[0], types.int16)


def _summed(method: str, total: Value, terms: _Terms) -> Value:
    """Adds the products of arranged pixels and weights."""
    if method == "smull":  # int16 holds the sum of two, since no weight is -128.
        each = [joined([*map(products.smull, split(x, 8), split(w, 8))]) for x, w in terms]
        for at in range(0, len(each), 2):
            total += convert(sum(each[at + 1 : at + 2], each[at]), types.int32)
        return total
    add = {"sdot": products.sdot, "vpmaddwd": products.vpmaddwd}.get(method, products.smlal)
    totals = split(total, LANES)
    for term in terms:
        totals = [*map(add, totals, *(split(v, v.lanes // len(totals)) for v in term))]
    return joined(totals)


class _ChannelBlock:
    """The channels from `at` on. Loads may pass the last channel, but stores do not."""

    def __init__(self, d: Depthwise, at: Value, method: str, element: str, result: str) -> None:
        self.d, self.at, self.element, self.result = d, at, element, result
        self.method, self.rows = MICROKERNELS[method], DEPTHWISE_ROWS[method]
        self.bias = pointer_to(d.bias, "int32") + 2 * at

    def weights(self, index: Value | int, count: Value | int) -> Value:
        """One of the block's `count` vectors of weights."""
        start = pointer_to(self.d.weights, self.method.packed)
        at = (self.at * count + index * _CHANNELS) * self.rows
        return load(start + at, lanes=_CHANNELS * self.rows)

    def line(self, index: Value) -> Value:
        d = self.d
        return operate("where", d.lines[index] < 0, d.padding, d.x + d.lines[index]) + self.at

    def column(self, lines: Sequence[Value], x: Value) -> list[Value]:
        """On Arm no branch tests for padding, since it would stop an in-order core's overlap."""
        d, padding = self.d, [self.d.padding] * len(lines)
        is_inside = convert(x, types.uint64) < convert(d.width, types.uint64)  # type: ignore[arg-type]
        starts = [line + x * d.pixel_bytes for line in lines]
        if ISA.is_arm:
            return self._read([operate("where", is_inside, start, d.padding) for start in starts])
        cells = [Cell(unknown) for unknown in self._read(padding)]
        for inside in either(is_inside):
            for cell, value in zip(cells, self._read(starts if inside else padding), strict=True):
                cell.value = value
        return [cell.value for cell in cells]

    def _read(self, starts: Sequence[Value | Bytes]) -> list[Value]:
        pixels = [load(pointer_to(start, self.element), lanes=_CHANNELS) for start in starts]
        if self.method.reads_as not in ("", self.element):
            pixels = [pixel ^ 128 for pixel in pixels]
        runs = range(0, len(pixels), self.rows)
        return [_arranged(self.method.name, pixels[i : i + self.rows]) for i in runs]

    def store(self, y: Value, x: Value, total: Value) -> None:
        d = self.d
        if self.result != "int32":
            scale = load(pointer_to(self.bias, "float32") + _CHANNELS, lanes=_CHANNELS)
            total = products.kept_whole(requantised(total, scale, d, self.result))
        total = shuffle(total, total, [*map(_ORDER.index, range(_CHANNELS))])
        out = pointer_to(d.target.out + (y * d.out_width + x) * d.target.stride, str(total.element))
        store(out + self.at, total, d.channels - self.at)


def _slide(block: _ChannelBlock, height: int, width: int, stride: int) -> None:
    """The window's columns are a ring of registers, and the loop is unrolled to go round it."""
    d, count = block.d, width * math.ceil(height / block.rows)
    kept = [block.weights(i, count) for i in range(count)] if height * width <= _TAPS_KEPT else []
    period = width // math.gcd(width, stride)
    for y in loop(0, d.height):
        lines = [block.line(y * height + i) for i in range(height)]
        for phase in loop(0, operate("minimum", d.dilation, d.out_width)):
            left = phase * stride - d.left
            ring = [[*map(Cell, block.column(lines, left + j * d.dilation))] for j in range(width)]
            for first in loop(phase, d.out_width, period * d.dilation):
                with ExitStack() as guards:
                    for turn in range(period):
                        x = first + turn * d.dilation
                        guards.enter_context(when(x < d.out_width, likely=True))
                        seen = [cell.value for column in ring for cell in column]
                        weights = kept or [block.weights(i, count) for i in range(count)]
                        terms = list(zip(seen, weights, strict=True))
                        total = _summed(block.method.name, load(block.bias, None, _CHANNELS), terms)
                        for j in range(width, width + stride):
                            ring.append(oldest := ring.pop(0))
                            new = block.column(lines, x * stride - d.left + j * d.dilation)
                            for cell, value in zip(oldest, new, strict=True):
                                cell.value = value
                        block.store(y, x, total)


def _any_window(block: _ChannelBlock) -> None:
    d, rows = block.d, block.rows
    runs = (d.kernel_height + (rows - 1)) >> (rows.bit_length() - 1)
    for y in loop(0, d.height):
        for x in loop(0, d.out_width):
            total = Cell(load(block.bias, lanes=_CHANNELS))
            for run in loop(0, runs):
                taps = [at_most(run * rows + i, d.kernel_height - 1) for i in range(rows)]
                lines = [block.line(y * d.kernel_height + tap) for tap in taps]
                for j in loop(0, d.kernel_width):
                    (seen,) = block.column(lines, x * d.stride - d.left + j * d.dilation)
                    weights = block.weights(j * runs + run, runs * d.kernel_width)
                    total.value = _summed(block.method.name, total.value, [(seen, weights)])
            block.store(y, x, total.value)


def lines(height: int, width: int, stride: int, *variant: str) -> Callable[..., None]:
    """A `height` of 0 stands for any window."""

    @intrinsic
    def blocks(d: Depthwise) -> None:
        for at in loop(0, d.channels, _CHANNELS):
            block = _ChannelBlock(d, at, *variant)
            _slide(block, height, width, stride) if height else _any_window(block)

    def kernel(d: Depthwise, part: int, scratch: Bytes) -> None:
        blocks(d)

    return kernel
