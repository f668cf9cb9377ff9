"""Depthwise convolution: a vector of channels slides along a line, loading each pixel once."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.arguments import Depthwise, Depthwises
from edgepool.ops.neon.kernels.finishing import activate, quantised
from edgepool.ops.neon.kernels.simd import Cell, call, intrinsic, jit, steps, when
from edgepool.ops.neon.kernels.tiling import ceil_div
from edgepool.ops.neon.kernels.value import LANES, Value, clamp, convert, fma, operate, whole
from edgepool.ops.neon.kernels.vectors import load, pointer_to, splat, store, sweep
from edgepool.ops.neon.memory import Bytes

_WEIGHTS_KEPT_IN_REGISTERS = 9


class _Slider:
    """One vector of channels. Bytes are summed as floats, which is exact below 2**24."""

    def __init__(
        self,
        d: Depthwise,
        shape: tuple[int, int, int],
        kinds: tuple[str, str],
        at: Value,
        count: Value | None,
    ) -> None:
        self.d, self.at, self.count = d, at, count
        self.height, self.width, self.stride = shape
        self.element, self.result = kinds
        taps = self.height * self.width
        self.weights = d.weights + at * taps
        few = taps <= _WEIGHTS_KEPT_IN_REGISTERS
        self.kept = [load(self.weights + tap * LANES) for tap in range(taps)] if few else []
        bias = pointer_to(d.bias, "float32" if self.element == "float32" else "int32") + 2 * at
        self.bias, self.scale = load(bias), load(pointer_to(bias, "float32") + LANES)
        self.start = self.bias if self.element == "float32" else splat(0)

    def line(self, y: Value, phase: Value) -> None:
        """Step `t` reads the first columns of output `t`, and ends the oldest output pending."""
        d, stride = self.d, self.stride
        offsets = [d.lines[y * self.height + i] for i in range(self.height)]
        sources = [operate("where", at < 0, d.padding, d.x + at) for at in offsets]
        lag = (self.width - 1) // stride
        pending = [Cell(self.start) for _ in range(lag)]
        column = Cell(phase * stride - d.left)
        for x in steps(phase - lag * d.dilation, d.out_width, d.dilation):
            sums = [Cell(self.start), *pending]
            for j in range(min(stride, self.width)):
                here = column.value + j * d.dilation
                with when((here >= 0) & (here < d.width), likely=True):
                    self._add_column(sources, here, sums, j)
            column.value += stride * d.dilation
            with when(x >= 0, likely=True):
                self._store((y * d.out_width + x) * d.out_pixel_bytes, sums[-1].value)
            for older in range(lag, 0, -1):
                sums[older].value = sums[older - 1].value

    def _add_column(
        self, sources: list[Value], column: Value, sums: list[Cell], first: int
    ) -> None:
        for i, source in enumerate(sources):
            pixel = pointer_to(source + column * self.d.pixel_bytes, self.element)
            x = load(pixel + self.at, self.count)
            if self.element != "float32":
                x = convert(convert(x, types.int32) - self.d.input_zero, types.float32)
            for total, j in zip(sums, range(first, self.width, self.stride), strict=False):
                tap = i * self.width + j
                weight = self.kept[tap] if self.kept else load(self.weights + tap * LANES)
                total.value = fma(x, weight, total.value)

    def _store(self, offset: Value, total: Value) -> None:
        d = self.d
        total = (
            clamp(total, d.low, d.high) if self.element == "float32" else whole(total) + self.bias
        )
        if self.result not in ("float32", "int32"):
            real = convert(total, types.float32) * self.scale
            total = quantised(real, d.low, d.high, d.zero, self.result)
        store(pointer_to(d.out + offset, self.result) + self.at, total, self.count)


def lines(height: int, width: int, stride: int, element: str, result: str) -> Callable[..., None]:
    @intrinsic
    def slide(d: Depthwise) -> None:
        for at, count in sweep(d.channels):
            slider = _Slider(d, (height, width, stride), (element, result), at, count)
            for y in steps(0, d.height):
                for phase in steps(0, operate("minimum", d.dilation, d.out_width)):
                    slider.line(y, phase)

    def kernel(d: Depthwise, part: int, scratch: Bytes) -> None:
        slide(d)

    return kernel


@jit
def some_lines(
    plan: Depthwises, x: Bytes, first: int, height: int, channel: int, channels: int, out: Bytes
) -> None:
    """Output lines from `first` on, for some channels. `x` and `out` are at the first of both."""
    d = plan.first
    taps = plan.taps
    piece = Depthwise(
        x,
        d.pixel_bytes,
        d.width,
        d.lines + first * plan.kernel_height,
        height,
        d.out_width,
        d.left,
        d.dilation,
        channels,
        d.weights + channel * taps,
        d.bias + 8 * channel,
        d.padding,
        d.input_zero,
        out,
        d.out_pixel_bytes,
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
        out = d.out + (image * d.height + first) * d.out_width * d.out_pixel_bytes
        height = min(plan.lines_per_part, d.height - first)
        some_lines(plan, d.x + image * plan.image_bytes, first, height, 0, d.channels, out)
        activate(plan.finish, out, height * d.out_width, d.channels, d.out_pixel_bytes)

    return kernel
