"""Multiplies rows by packed weights, slice by slice."""

import math

from edgepool.ops.neon.arguments import Panel, Panels
from edgepool.ops.neon.kernels.finishing import activate
from edgepool.ops.neon.kernels.simd import call, jit
from edgepool.ops.neon.kernels.value import ISA
from edgepool.ops.neon.kernels.vectors import address
from edgepool.ops.neon.memory import Bytes, Longs

TABLE_PADDING = max(ISA.tile_rows)


@jit
def pad_table(table: Longs, height: int) -> None:
    """A tile that overhangs the last row reads it again."""
    for row in range(height, height + TABLE_PADDING):
        table[row] = table[height - 1]


@jit
def list_rows(table: Longs, first: Bytes, stride: int, height: int) -> None:
    for row in range(height):
        table[row] = address(first) + row * stride
    pad_table(table, height)


@jit
def multiply(
    panels: Panels,
    chosen: range,
    rows: Longs,
    pitch: int,
    height: int,
    shift: int,
    weights: Bytes,
    bias: Bytes,
    adds_residual: int,
    residual: Bytes,
    out: Bytes,
    stride: int,
) -> None:
    """`residual` and `out` are at column 0. A later slice of a panel adds to what is in `out`."""
    finish = panels.finish
    for index in chosen:
        for cut in range(panels.cuts):
            piece = panels.slices[index * panels.cuts + cut]
            at, is_last = piece.column * panels.itemsize, cut == panels.cuts - 1
            arguments = Panel(
                rows + piece.first_tap * pitch,
                pitch,
                height,
                shift + piece.shift,
                piece.taps,
                piece.depth,
                weights + piece.weights,
                piece.weight_bytes,
                panels.zeros if cut else bias + piece.bias,
                adds_residual + cut,
                (out if cut else residual) + at,
                out + at,
                stride,
                piece.width,
                finish.low if is_last else -math.inf,
                finish.high if is_last else math.inf,
                finish.zero,
            )
            call(piece.code, arguments)
    start = panels.slices[chosen.start * panels.cuts].column
    activate(
        finish, out + start * panels.itemsize, height, piece.column + piece.width - start, stride
    )
