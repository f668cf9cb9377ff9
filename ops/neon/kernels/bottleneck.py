"""An inverted residual block whose wide tensors never leave the cache."""

from collections.abc import Callable

from edgepool.ops.neon.jit.arguments import BottleneckArguments, Destination, Rows
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import jit
from edgepool.ops.neon.jit.vectors import longs
from edgepool.ops.neon.kernels.depthwise import some_lines
from edgepool.ops.neon.kernels.epilogue import activate
from edgepool.ops.neon.kernels.gemm import gemm, list_rows, moved
from edgepool.ops.neon.kernels.tiling import ceil_div


@jit
def _expand(
    b: BottleneckArguments, panel: int, table: Longs, start: int, stop: int, ring: Bytes
) -> None:
    """Expands the input lines `start` to `stop`, listed in `table`, into a panel's ring buffer."""
    width, pitch = b.geometry.width, b.depthwise.first.pixel_bytes
    column = b.expand.slices[panel * b.expand.cuts].column
    while start < stop:
        slot = start % b.ring_lines
        lines = min(stop - start, b.ring_lines - slot)
        out = ring + (slot * width * pitch - b.expand.itemsize * column)
        rows, target = Rows(table, 0, lines * width, 0), Destination(0, out, out, pitch)
        gemm(b.expand, range(panel, panel + 1), rows, b.expand_weights, b.expand_bias, target)
        start, table = start + lines, table + lines * width


@jit
def _project(b: BottleneckArguments, table: Longs, band: Bytes, first: int, pixels: int) -> None:
    pitch = b.depthwise.first.target.stride
    activate(b.depthwise.finish, band, pixels, b.geometry.channels, pitch)
    rows, target = list_rows(table, band, pitch, pixels), moved(b.target, first * b.target.stride)
    gemm(b.project, range(b.project.total), rows, b.project_weights, b.project_bias, target)


def run() -> Callable[..., None]:
    """A block with no expanding convolution gives its input straight to the depthwise one."""

    def kernel(b: BottleneckArguments, part: int, scratch: Bytes) -> None:
        g, depthwise = b.geometry, b.depthwise
        table, band = longs(scratch), scratch + b.band
        into_band = Destination(0, band, band, depthwise.first.target.stride)
        image, down = divmod(part, ceil_div(g.out_height, depthwise.lines_per_part))
        x = b.x + image * g.height * g.width * b.pixel_bytes
        first = down * depthwise.lines_per_part
        last, expanded = min(first + depthwise.lines_per_part, g.out_height), 0
        while first < last:
            height = min(b.lines_per_band, last - first)
            top = first * g.stride_y - g.top
            reach = (height - 1) * g.stride_y + (g.kernel_height - 1) * g.dilation_y + 1
            start, expanded = max(top, expanded), max(min(top + reach, g.height), expanded)
            if not b.expand.total:
                some_lines(depthwise, x, first, height, 0, g.channels, into_band)
            elif start < expanded:
                pixels = (expanded - start) * g.width
                list_rows(table, x + start * g.width * b.pixel_bytes, b.pixel_bytes, pixels)
            for panel in range(b.expand.total):
                piece = b.expand.slices[panel * b.expand.cuts]
                ring = scratch + (b.rings + panel * b.ring_bytes)
                _expand(b, panel, table, start, expanded, ring)
                columns = moved(into_band, b.expand.itemsize * piece.column)
                some_lines(depthwise, ring, first, height, piece.column, piece.width, columns)
            _project(
                b, table, band, (image * g.out_height + first) * g.out_width, height * g.out_width
            )
            first += height

    return kernel
