"""Formulas on blocks, and the interpreter that chains them within the first-level cache."""

from collections.abc import Callable, Mapping
from typing import Any

from edgepool.ops.compiler.formulas import FORMULAS, Operand, Term
from edgepool.ops.neon.jit.arguments import Block, Formulas, Move
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, intrinsic
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Value,
    as_type,
    at_least,
    at_most,
    convert,
    element_type,
    lanes_of,
    operate,
    widened,
)
from edgepool.ops.neon.jit.vectors import address, load, longs, pointer_to, stream, sweep
from edgepool.ops.neon.kernels.maths import FUNCTIONS, one_plus_exp_of_minus
from edgepool.ops.neon.kernels.tiling import corner, place, share

_BOUNDS = {"maximum": at_least, "minimum": at_most}
_IN_HALVES = (
    *("Add", "Sub", "Mul", "Div", "Maximum", "Minimum", "Neg", "Abs", "Linear", "ReLu", "PRelu"),
    *("BoundedReLu", "LeakyReLu", "HardSigmoid", "HardSwish", "Sigmoid", "Swish", "Gelu", "Erf"),
)


def _vectors(term: Operand) -> int:
    """Two vectors at once hide the latency of a long formula, but slow a short one's streaming."""
    if not isinstance(term, Term):
        return 1
    return 2 if term.operator in FUNCTIONS else max(map(_vectors, term.arguments), default=1)


def render(term: Operand, leaves: Mapping[str, Value], kind: Any) -> Value:
    """Emits the instructions of a formula's term. A number in it becomes a vector of `kind`."""
    if not isinstance(term, Term):
        return as_type(term, kind)
    if not term.arguments:
        return leaves[term.operator]
    match term:
        case Term("add", (1, Term("exp", (Term("neg", (x,)),)))):
            return one_plus_exp_of_minus(render(x, leaves, kind))
    values = [render(argument, leaves, kind) for argument in term.arguments]
    if term.operator in FUNCTIONS:
        return FUNCTIONS[term.operator](*values)
    if term.operator in _BOUNDS and term.arguments[1] in (Term("a"), Term("b")):
        return _BOUNDS[term.operator](*values)  # A parameter is never NaN: one instruction.
    return operate(term.operator, *values)


def _write(block: Block, dtype: str, at: Value, vector: Value, count: Value | None) -> None:
    target = pointer_to(block.out, dtype) + at
    vector = convert(convert(vector, element_type(dtype)), target.kind.dtype)
    stream(target, vector, count, block.past_cache)


def formula(name: str, result: str, *dtypes: str) -> Callable[..., None]:
    """Halves are widened to float32, unless both the CPU and the formula can do without."""
    in_halves = ISA.has_float16 and name in _IN_HALVES
    widest = max(map(lanes_of, (result, *dtypes))) if in_halves or name == "Cast" else LANES
    lanes = _vectors(FORMULAS[name].term) * widest

    def read(pointer: Bytes, dtype: str, at: Value, count: Value | None) -> Value:
        vector = convert(load(pointer_to(pointer, dtype) + at, count, lanes), element_type(dtype))
        return vector if in_halves else widened(vector)

    @intrinsic
    def apply(block: Block) -> None:
        for at, count in sweep(block.length, lanes):
            inputs = [read(p, t, at, count) for p, t in zip(block[1:4], dtypes, strict=False)]
            kind = inputs[-1].kind
            leaves = dict(zip("xyz", inputs, strict=False))
            leaves.update(a=as_type(block.a, kind), b=as_type(block.b, kind))
            _write(block, result, at, render(FORMULAS[name].term, leaves, kind), count)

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
                code, out, x, y, z, a, b, past_cache = program.operations[index]
                target, first = scratch + offsets[out], scratch + offsets[x]
                second, third = scratch + offsets[y], scratch + offsets[z]
                call(code, Block(target, first, second, third, rows * columns, a, b, past_cache))
            if view.move:  # The last view is the output's.
                block = scratch + offsets[program.inputs]
                outward = Move(
                    block, columns * size, size, start, view.row, view.column, rows, columns
                )
                call(view.move, outward)

    return kernel
