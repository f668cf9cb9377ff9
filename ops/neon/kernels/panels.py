"""Multiplies rows by packed weights, slice by slice."""

import math

from edgepool.ops.neon.jit.arguments import Panel, Panels, Rows, Target
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import call, jit
from edgepool.ops.neon.jit.vectors import address
from edgepool.ops.neon.kernels.finishing import activate
from edgepool.ops.neon.machine import TABLE_PADDING


@jit
def pad_table(table: Longs, height: int) -> None:
    """A tile that overhangs the last row reads it again."""
    for row in range(height, height + TABLE_PADDING):
        table[row] = table[height - 1]


@jit
def list_rows(table: Longs, first: Bytes, stride: int, height: int) -> Rows:
    for row in range(height):
        table[row] = address(first) + row * stride
    pad_table(table, height)
    return Rows(table, 0, height, 0)


@jit
def moved(target: Target, nbytes: int) -> Target:
    return Target(
        target.adds_residual, target.residual + nbytes, target.out + nbytes, target.stride
    )


@jit
def multiply(
    panels: Panels, chosen: range, rows: Rows, weights: Bytes, bias: Bytes, target: Target
) -> None:
    """`target` is at column 0. A later slice of a panel adds to what the one before stored."""
    finish = panels.finish
    for index in chosen:
        for cut in range(panels.cuts):
            piece, is_last = panels.slices[index * panels.cuts + cut], cut == panels.cuts - 1
            table, here = (
                rows.table + piece.first_tap * rows.pitch,
                moved(target, piece.column * panels.itemsize),
            )
            arguments = Panel(
                Rows(table, rows.pitch, rows.height, rows.shift + piece.shift),
                piece.taps,
                piece.depth,
                weights + piece.weights,
                piece.weight_bytes,
                panels.zeros if cut else bias + piece.bias,
                Target(1, here.out, here.out, here.stride) if cut else here,
                piece.width,
                finish.low if is_last else -math.inf,
                finish.high if is_last else math.inf,
                finish.zero,
            )
            call(piece.code, arguments)
    start = panels.slices[chosen.start * panels.cuts].column
    width = piece.column + piece.width - start
    activate(finish, target.out + start * panels.itemsize, rows.height, width, target.stride)


@jit
def plain_product(panels: Panels, rows: Rows, weights: Bytes, out: Bytes, stride: int) -> None:
    """All the panels, with no bias or residual."""
    multiply(panels, range(panels.total), rows, weights, panels.zeros, Target(0, out, out, stride))
