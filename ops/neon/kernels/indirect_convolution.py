"""Indirect convolution: a GEMM that finds its rows through a table of addresses.

That table, the indirection buffer, takes the place of im2col and of padding the image.
"""

from collections.abc import Callable

from edgepool.ops.neon.jit.arguments import IndirectConvolution, Rows
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import Cell, intrinsic, jit
from edgepool.ops.neon.jit.value import LANES, Value
from edgepool.ops.neon.jit.vectors import address, copy_run, lane_numbers, longs, store, sweep
from edgepool.ops.neon.kernels.gemm import gemm, moved, pad_table
from edgepool.ops.neon.kernels.tiling import ceil_div, share


@intrinsic
def _list_addresses(table: Value, first: Value, stride: Value, length: Value) -> None:
    """By additions, since neither Neon nor AVX2 multiplies 64-bit lanes."""
    addresses = Cell(lane_numbers("int64", LANES // 2) * stride + first)
    for at, count in sweep(length, LANES // 2):
        store(table + at, addresses.value, count)
        addresses.value += stride * (LANES // 2)


@jit
def _patch(p: IndirectConvolution, entry: Longs, line: Bytes, x: int, patch: Bytes) -> Bytes:
    """Points an entry at a padded copy of pixels that cross the image's edge.

    Returns the next free byte after the copy.
    """
    start, stop = max(x, 0), min(x + p.span, p.geometry.width)
    if start >= stop:
        entry[0] = address(p.padding)
        return patch
    entry[0], size = address(patch), p.pixel_bytes
    copy_run(patch, p.padding, p.span * size)
    copy_run(patch + (start - x) * size, line + start * size, (stop - start) * size)
    return patch + p.span * size


@jit
def _locate(
    p: IndirectConvolution, image: Bytes, first: int, length: int, table: Longs, patch: Bytes
) -> Bytes:
    """Fills the indirection buffer for `length` pixels of one output line."""
    g = p.geometry
    line, out_x = divmod(first, g.out_width)
    index, out_y = divmod(line, g.out_height)
    for i in range(g.kernel_height):
        y = out_y * g.stride_y - g.top + i * g.dilation_y
        source = image + (index * g.height + y) * g.width * p.pixel_bytes
        for j in range(g.kernel_width // p.span):
            x = out_x * g.stride_x - g.left + j * g.dilation_x
            if 0 <= y < g.height:
                start = address(source + x * p.pixel_bytes)
                _list_addresses(table, start, g.stride_x * p.pixel_bytes, length)
                left, right = 0, length - 1
                while left < length and x + left * g.stride_x < 0:
                    patch = _patch(p, table + left, source, x + left * g.stride_x, patch)
                    left += 1
                while right >= left and x + right * g.stride_x + p.span > g.width:
                    patch = _patch(p, table + right, source, x + right * g.stride_x, patch)
                    right -= 1
            else:
                _list_addresses(table, address(p.padding), 0, length)
            table = table + p.pitch
    return patch


def convolve() -> Callable[..., None]:
    def kernel(p: IndirectConvolution, part: int, scratch: Bytes) -> None:
        g, table, patch = p.geometry, longs(scratch), scratch + p.patches
        rest, across = divmod(part, ceil_div(p.panels.total, p.panels_per_part))
        group, down = divmod(rest, ceil_div(p.height, p.rows_per_part))
        offsets, first = p.groups + 4 * group, down * p.rows_per_part
        height, done = min(p.rows_per_part, p.height - first), 0
        for tap in range(p.joined):
            start, stride = p.sources[tap]
            _list_addresses(table + tap * p.pitch, address(start) + first * stride, stride, height)
        while done < height and not p.joined:
            length = min(height - done, g.out_width - (first + done) % g.out_width)
            patch = _locate(p, p.x + offsets[0], first + done, length, table + done, patch)
            done += length
        for tap in range(g.kernel_height * g.kernel_width // p.span):
            pad_table(table + tap * p.pitch, height)
        chosen = share(across, p.panels_per_part, p.panels.total)
        rows = Rows(table, p.pitch, height, 0)
        target = moved(p.target, offsets[3] + first * p.target.stride)
        gemm(p.panels, chosen, rows, p.weights + offsets[1], p.bias + offsets[2], target)

    return kernel
