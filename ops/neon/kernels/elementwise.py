"""Formulas on blocks, and the interpreter that chains them within the first-level cache."""

from collections.abc import Callable, Mapping
from typing import Any

from numba import types

from edgepool.ops.formulas import FORMULAS, Operand, Term
from edgepool.ops.neon.arguments import Block, Formulas, Move
from edgepool.ops.neon.kernels.halves import from_half, to_half
from edgepool.ops.neon.kernels.maths import FUNCTIONS
from edgepool.ops.neon.kernels.simd import call, intrinsic
from edgepool.ops.neon.kernels.tiling import corner, place, share
from edgepool.ops.neon.kernels.value import LANES, Value, as_type, convert, element_type, operate
from edgepool.ops.neon.kernels.vectors import (
    address,
    load,
    longs,
    pointer_to,
    store,
    sweep,
)
from edgepool.ops.neon.memory import Bytes

_LANES = 2 * LANES
"""Two vectors at once hide the latency of a long formula."""


def render(term: Operand, leaves: Mapping[str, Value], kind: Any) -> Value:
    """A number becomes a vector of `kind`."""
    if not isinstance(term, Term):
        return as_type(term, kind)
    if not term.arguments:
        return leaves[term.operator]
    values = [render(argument, leaves, kind) for argument in term.arguments]
    if term.operator in FUNCTIONS:
        return FUNCTIONS[term.operator](*values)
    return operate(term.operator, *values)


def _read(pointer: Bytes, dtype: str, at: Value, count: Value | None) -> Value:
    vector = load(pointer_to(pointer, dtype.replace("float16", "uint16")) + at, count, _LANES)
    return from_half(vector) if dtype == "float16" else convert(vector, element_type(dtype))


def _write(pointer: Bytes, dtype: str, at: Value, vector: Value, count: Value | None) -> None:
    if dtype == "float16":
        store(pointer_to(pointer, "uint16") + at, to_half(convert(vector, types.float32)), count)
    else:
        target = pointer_to(pointer, dtype) + at
        store(target, convert(convert(vector, element_type(dtype)), target.kind.dtype), count)


def formula(name: str, result: str, *dtypes: str) -> Callable[..., None]:
    @intrinsic
    def apply(block: Block) -> None:
        for at, count in sweep(block.length, _LANES):
            inputs = [_read(p, t, at, count) for p, t in zip(block[1:4], dtypes, strict=False)]
            kind = inputs[-1].kind
            leaves = dict(zip("xyz", inputs, strict=False))
            leaves.update(a=as_type(block.a, kind), b=as_type(block.b, kind))
            _write(block.out, result, at, render(FORMULAS[name].term, leaves, kind), count)

    def kernel(block: Block, part: int, scratch: Bytes) -> None:
        apply(block)

    return kernel


def interpret() -> Callable[..., None]:
    """The scratch holds a table of where each block is, and then the blocks themselves."""

    def kernel(program: Formulas, part: int, scratch: Bytes) -> None:
        tiling, offsets = program.tiling, longs(scratch)
        for index in range(program.blocks):
            offsets[index] = (index + 1) * program.block_bytes
        for tile in share(part, tiling.tiles_per_part, tiling.tiles):
            rectangle, row, column = corner(tiling, tile)
            rows = min(tiling.tile_rows, tiling.rows - row)
            columns = min(tiling.tile_columns, tiling.columns - column)
            for index in range(program.inputs + 1):
                view = program.views[index]
                start, size = place(tiling, view, rectangle, row, column), view.itemsize
                if not view.move:
                    offsets[index] = address(start) - address(scratch)
                elif index < program.inputs:
                    block = scratch + offsets[index]
                    inward = Move(
                        start, view.row, view.column, block, columns * size, size, rows, columns
                    )
                    call(view.move, inward)
            for index in range(program.length):
                code, out, x, y, z, a, b = program.operations[index]
                target, first = scratch + offsets[out], scratch + offsets[x]
                second, third = scratch + offsets[y], scratch + offsets[z]
                call(code, Block(target, first, second, third, rows * columns, a, b))
            if view.move:  # The last view is the output's.
                block = scratch + offsets[program.inputs]
                outward = Move(
                    block, columns * size, size, start, view.row, view.column, rows, columns
                )
                call(view.move, outward)

    return kernel
