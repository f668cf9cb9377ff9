"""GEMM on packed weights: calls the microkernel for each slice of each panel."""

import math

from edgepool.ops.neon.jit.arguments import Destination, MicrokernelArguments, Panels, Rows
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import call, jit
from edgepool.ops.neon.jit.vectors import address
from edgepool.ops.neon.kernels.epilogue import activate
from edgepool.ops.neon.microkernels import TABLE_PADDING


@jit
def pad_table(table: Longs, height: int) -> None:
    """Repeats the last address, so that a tile which overhangs the last row reads valid memory."""
    for row in range(height, height + TABLE_PADDING):
        table[row] = table[height - 1]


@jit
def list_rows(table: Longs, first: Bytes, stride: int, height: int) -> Rows:
    for row in range(height):
        table[row] = address(first) + row * stride
    pad_table(table, height)
    return Rows(table, 0, height, 0)


@jit
def moved(target: Destination, nbytes: int) -> Destination:
    return Destination(
        target.adds_residual, target.residual + nbytes, target.out + nbytes, target.stride
    )


@jit
def gemm(
    panels: Panels, chosen: range, rows: Rows, weights: Bytes, bias: Bytes, target: Destination
) -> None:
    """Multiplies `rows` by the `chosen` panels. `target` points at column 0.

    Each later slice of a panel adds to the sums that the slice before it stored.
    """
    finish = panels.finish
    for index in chosen:
        for cut in range(panels.cuts):
            piece, is_last = panels.slices[index * panels.cuts + cut], cut == panels.cuts - 1
            table = rows.table + piece.first_tap * rows.pitch
            here = moved(target, piece.column * panels.itemsize)
            arguments = MicrokernelArguments(
                Rows(table, rows.pitch, rows.height, rows.shift + piece.shift),
                piece.taps,
                piece.depth,
                weights + piece.weights,
                piece.weight_bytes,
                panels.zeros if cut else bias + piece.bias,
                Destination(1, here.out, here.out, here.stride) if cut else here,
                piece.width,
                finish.low if is_last else -math.inf,
                finish.high if is_last else math.inf,
                finish.zero,
            )
            call(piece.code, arguments)
    start = panels.slices[chosen.start * panels.cuts].column
    width = piece.column + piece.width - start
    out = target.out + start * panels.itemsize
    residual = address(target.residual) - address(target.out)
    activate(finish, out, rows.height, width, target.stride, residual)


@jit
def plain_gemm(panels: Panels, rows: Rows, weights: Bytes, out: Bytes, stride: int) -> None:
    """A GEMM over all the panels, with no bias or residual."""
    gemm(panels, range(panels.total), rows, weights, panels.zeros, Destination(0, out, out, stride))
