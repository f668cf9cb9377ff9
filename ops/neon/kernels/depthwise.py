"""Depthwise convolution: a vector of channels slides along a line, loading each pixel once."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.arguments import Depthwise, Depthwises, Destination
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, call, intrinsic, jit, loop, when
from edgepool.ops.neon.jit.value import (
    ISA,
    Value,
    as_type,
    clamp,
    fma,
    lanes_of,
    operate,
    reinterpret,
    shuffle,
)
from edgepool.ops.neon.jit.vectors import load, pointer_to, reload, store
from edgepool.ops.neon.kernels.epilogue import activate
from edgepool.ops.neon.kernels.gemm import moved
from edgepool.ops.neon.kernels.tiling import ceil_div

_WEIGHTS_KEPT, _SOME_WEIGHTS_KEPT = 9, 15
"""A window with up to 9 taps keeps its weights in registers, and on Arm a larger one keeps some."""

_RELOADS = ISA.is_arm and ISA.has_float16
_WIDEST_PAIRED_ON_AVX2 = 5
_LONGEST_UNROLLED_LAG = 4
_PIXELS_AT_ONCE = 4
_Variant = tuple[int, int, int, str]


class _Slider:
    """Slides one or two vectors of channels along a line."""

    def __init__(
        self, d: Depthwise, variant: _Variant, at: Value, count: Value | None, vectors: int
    ) -> None:
        self.d, self.at, self.count, self.vectors = d, at, count, vectors
        self.height, self.width, self.stride, self.element = variant
        self.lanes = lanes_of(self.element)
        taps = self.height * self.width
        kept = taps if taps <= _WEIGHTS_KEPT else _SOME_WEIGHTS_KEPT * ISA.is_arm
        self.kept = [self._weight(tap) for tap in range(min(kept, taps))]
        self.bias = pointer_to(d.bias, self.element) + at
        self.start = load(self.bias, lanes=vectors * self.lanes)

    def _weight(self, tap: Value | int) -> Value:
        taps, lanes = self.height * self.width, self.lanes
        first = pointer_to(self.d.weights, self.element) + (self.at * taps + tap * lanes)
        if self.vectors == 1:
            return load(first)
        return shuffle(load(first), load(first + taps * lanes), range(2 * lanes))

    def all_lines(self) -> None:
        for y in loop(0, self.d.height):
            for phase in loop(0, operate("minimum", self.d.dilation, self.d.out_width)):
                self._line(y, phase)

    def _line(self, y: Value, phase: Value) -> None:
        """Each turn starts the sum of one output pixel, and stores the oldest pending sum.

        With a turn written out for each pending sum, none has to move to another register.
        """
        d, stride, dilation = self.d, self.stride, self.d.dilation
        offsets = [d.lines[y * self.height + i] for i in range(self.height)]
        sources = [operate("where", at < 0, d.padding, d.x + at) for at in offsets]
        lag = (self.width - 1) // stride
        turns = lag + 1 if ISA.is_arm and lag <= _LONGEST_UNROLLED_LAG else 1
        sums = [Cell(self.start) for _ in range(lag + 1)]
        # Places along the input line and in the output count bytes.
        column, apart = Cell((phase * stride - d.left) * d.pixel_bytes), d.pixel_bytes * dilation
        end = reinterpret(as_type(d.width * d.pixel_bytes, types.int64), types.uint64)
        start, stop = ((y + i) * d.out_width * d.target.stride for i in (0, 1))
        step = dilation * d.target.stride
        begin = start + phase * d.target.stride - lag * step
        # Never true. If LLVM saw how `begin` grows, it would keep and spill a counter for each use.
        begin = operate("where", offsets[0] < -1, stop, begin)
        for first in loop(begin, stop, turns * step):
            for turn in range(turns):
                out = first + turn * step
                with when(not turn or out < stop, likely=True):
                    sums[0].value = reload(self.bias, self.start.lanes) if _RELOADS else self.start
                    for j in range(min(stride, self.width)):
                        here = column.value + j * apart
                        with when(reinterpret(here, types.uint64) < end, likely=True):
                            self._add_column(sources, here, sums, j)
                    column.value += stride * apart
                    with when(turn >= lag or out >= start, likely=True):
                        self._store(out, sums[-1].value)
                if turns > 1:
                    sums = [sums[-1], *sums[:-1]]
            for older in range(lag if turns == 1 else 0, 0, -1):
                sums[older].value = sums[older - 1].value

    def _add_column(
        self, sources: list[Value], column: Value, sums: list[Cell], first: int
    ) -> None:
        for i, source in enumerate(sources):
            x = self._pixel(source + column)
            for total, j in zip(sums, range(first, self.width, self.stride), strict=False):
                tap = i * self.width + j
                weight = self.kept[tap] if tap < len(self.kept) else self._weight(tap)
                total.value = fma(x, weight, total.value)

    def _pixel(self, start: Value) -> Value:
        return load(
            pointer_to(start, self.element) + self.at, self.count, self.vectors * self.lanes
        )

    def _store(self, offset: Value, total: Value) -> None:
        d, target, summed = self.d, self.d.target, Cell(total)
        with when(target.adds_residual, likely=False):
            residual = pointer_to(target.residual + offset, self.element) + self.at
            summed.value += load(residual, self.count, total.lanes)
        out = pointer_to(target.out + offset, self.element) + self.at
        store(out, clamp(summed.value, d.low, d.high), self.count)


class _AnyWindow(_Slider):
    """Takes the window's size as an argument. A few output pixels share each load of a weight."""

    def all_lines(self) -> None:
        d, self.height, self.width = self.d, self.d.kernel_height, self.d.kernel_width
        for y in loop(0, d.height):
            for first in loop(0, d.out_width, _PIXELS_AT_ONCE):
                sums = [Cell(self.start) for _ in range(_PIXELS_AT_ONCE)]
                for i in loop(0, self.height):
                    line = d.lines[y * self.height + i]
                    for j in loop(0, self.width):
                        weight = self._weight(i * self.width + j)
                        for x, total in enumerate(sums):
                            column = (first + x) * d.stride + j * d.dilation - d.left
                            inside = (line >= 0) & (column >= 0) & (column < d.width)
                            pixel = d.x + (line + column * d.pixel_bytes)
                            seen = self._pixel(operate("where", inside, pixel, d.padding))
                            total.value = fma(seen, weight, total.value)
                for x, total in enumerate(sums):
                    with when(first + x < d.out_width, likely=True):
                        self._store((y * d.out_width + first + x) * d.target.stride, total.value)


def lines(height: int, width: int, stride: int, element: str) -> Callable[..., None]:
    """A `height` of 0 stands for any window."""
    slider = _Slider if height else _AnyWindow
    variant = height, width, stride, element
    # Two vectors at once halve the loop's overhead, where the registers hold both.
    # On AVX2 they spill, but read whole cache lines, which pays if a pixel has several.
    is_avx2 = ISA.family == "avx2"
    is_paired = width <= _WIDEST_PAIRED_ON_AVX2 if is_avx2 else height * width <= _WEIGHTS_KEPT
    vectors = 2 if is_paired else 1
    lanes = lanes_of(element)

    @intrinsic
    def slide(d: Depthwise) -> None:
        whole = as_type(d.channels & -(vectors * lanes), types.int64)
        if is_avx2 and vectors == 2 and stride == 1:
            whole = operate("where", d.channels < 4 * lanes, 0, whole)
        for at in loop(0, whole, vectors * lanes):
            slider(d, variant, at, None, vectors).all_lines()
        if vectors == 2 and (is_avx2 or element == "float16"):  # A panel is often three wide.
            for at in loop(whole, d.channels & -lanes, lanes):
                slider(d, variant, at, None, 1).all_lines()
            whole = as_type(d.channels & -lanes, types.int64)
        for at in loop(whole, d.channels, lanes):
            slider(d, variant, at, d.channels - at, 1).all_lines()

    def kernel(d: Depthwise, part: int, scratch: Bytes) -> None:
        slide(d)

    return kernel


@jit
def some_lines(
    plan: Depthwises,
    x: Bytes,
    first: int,
    height: int,
    channel: int,
    channels: int,
    target: Destination,
) -> None:
    """Computes some channels of the output lines from `first` on.

    `x` and `target` point at the first of those channels.
    """
    d = plan.first
    piece = Depthwise(
        x,
        d.pixel_bytes,
        d.width,
        d.lines + first * d.kernel_height,
        height,
        d.out_width,
        d.left,
        d.kernel_height,
        d.kernel_width,
        d.stride,
        d.dilation,
        channels,
        d.weights + channel * plan.weight_bytes // 4,
        d.bias + channel * plan.bias_bytes,
        d.padding,
        target,
        d.low,
        d.high,
        d.zero,
    )
    call(plan.code, piece)


def convolve() -> Callable[..., None]:
    def kernel(plan: Depthwises, part: int, scratch: Bytes) -> None:
        d = plan.first
        image, band = divmod(part, ceil_div(d.height, plan.lines_per_part))
        first = band * plan.lines_per_part
        target = moved(d.target, (image * d.height + first) * d.out_width * d.target.stride)
        height = min(plan.lines_per_part, d.height - first)
        some_lines(plan, d.x + image * plan.image_bytes, first, height, 0, d.channels, target)
        activate(plan.finish, target.out, height * d.out_width, d.channels, target.stride)

    return kernel
