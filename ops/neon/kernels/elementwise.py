"""Formulas on blocks, and the interpreter that chains them within the first-level cache."""

import ast
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from edgepool.ops.compiler.formulas import FORMULAS, Operand, Term
from edgepool.ops.neon.jit.arguments import Block, Formulas, Move
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, intrinsic, loop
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
from edgepool.ops.neon.jit.vectors import (
    address,
    at_address,
    load,
    longs,
    pointer_to,
    splat,
    store,
    stream,
    sweep,
)
from edgepool.ops.neon.kernels.maths import FUNCTIONS, one_plus_exp_of_minus
from edgepool.ops.neon.kernels.tiling import corner, place, share

_BOUNDS = {"maximum": at_least, "minimum": at_most}
_SHORT = ("Add", "Sub", "Mul", "Cast", "RoundedProduct", "RoundedQuotient")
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
    narrow = _vectors(FORMULAS[name].term) * widest
    has_bytes = not {result, *dtypes}.isdisjoint(("int8", "uint8"))
    # Four vectors make a whole one of bytes, and on Arm they spare a short formula's loop overhead.
    wide = 4 * LANES if name in _SHORT and (has_bytes or ISA.is_arm) else 0

    def compute(block: Block, at: Value, count: Value | None, lanes: int) -> None:
        inputs = []
        for pointer, dtype in zip(block[1:4], dtypes, strict=False):
            x = convert(load(pointer_to(pointer, dtype) + at, count, lanes), element_type(dtype))
            inputs.append(x if in_halves else widened(x))
        leaves, kind = dict(zip("xyz", inputs, strict=False)), inputs[-1].kind
        leaves.update(a=as_type(block.a, kind), b=as_type(block.b, kind))
        _write(block, result, at, render(FORMULAS[name].term, leaves, kind), count)

    @intrinsic
    def apply(block: Block) -> None:
        done = block.length & -wide
        for at in loop(0, done, wide) if wide else ():
            compute(block, at, None, wide)
        for at, count in sweep(block.length - done, narrow):
            compute(block, at + done, count, narrow)

    def kernel(block: Block, part: int, scratch: Bytes) -> None:
        apply(block)

    return kernel


def by_rows(expression: str, result: str) -> Callable[..., None]:
    """A whole program in registers. Each step rounds as it would in a kernel of its own."""
    tree: Any = ast.parse(expression, mode="eval").body
    lanes = LANES * (4 if result != "float32" or ISA.is_arm else 2)
    lanes = 2 * LANES if _vectors(FORMULAS[tree.func.id].term) > 1 else lanes

    def reader(node: Any, starts: Iterator[Value]) -> Callable[[Value, Value | None], Value]:
        if isinstance(node, ast.Name):
            start = at_address(next(starts), "int32" if node.id == "ints" else "float32")
            one = splat(start[0], lanes=lanes) if node.id == "one" else None
            return lambda at, count: one or load(start + at, count, lanes)
        readers = [reader(argument, starts) for argument in node.args]

        def computed(at: Value, count: Value | None) -> Value:
            values = [read(at, count) for read in readers]
            leaves = dict(zip("xyz", values, strict=False))
            y = render(FORMULAS[node.func.id].term, leaves, values[-1].kind)
            return convert(y, element_type("float32")) if node.func.id == "Cast" else y

        return computed

    @intrinsic
    def one_row(addresses: Value, columns: Value) -> None:
        starts = (addresses[index] for index in itertools.count())
        read, out = reader(tree, starts), at_address(next(starts), result)
        for at, count in sweep(columns, lanes):
            store(out + at, convert(read(at, count), element_type(result)), count)

    def kernel(program: Formulas, part: int, scratch: Bytes) -> None:
        tiling, addresses = program.tiling, longs(scratch)
        for tile in share(part, tiling.tiles_per_part, tiling.tiles):
            rectangle, row, column = corner(tiling, tile)
            for index in range(program.inputs + 1):
                view = program.views[index]
                addresses[index] = address(place(tiling, view, rectangle, row, column))
            for _ in range(min(tiling.tile_rows, tiling.rows - row)):
                one_row(addresses, min(tiling.tile_columns, tiling.columns - column))
                for index in range(program.inputs + 1):
                    addresses[index] += program.views[index].row

    return kernel


def interpret() -> Callable[..., None]:
    """The scratch holds a table of where each block is, and then the blocks themselves.

    The table also has the address that each input's block was copied from. A broadcast input is the
    same for many tiles in a row, and is copied only once.
    """

    def kernel(program: Formulas, part: int, scratch: Bytes) -> None:
        tiling, offsets = program.tiling, longs(scratch)
        for index in range(program.blocks):
            offsets[index] = (index + 1) * program.block_bytes
        sources, last_sides = offsets + program.blocks, (0, 0)
        for tile in share(part, tiling.tiles_per_part, tiling.tiles):
            rectangle, row, column = corner(tiling, tile)
            rows = min(tiling.tile_rows, tiling.rows - row)
            columns = min(tiling.tile_columns, tiling.columns - column)
            is_alike, last_sides = (rows, columns) == last_sides, (rows, columns)
            for index in range(program.inputs + 1):
                view = program.views[index]
                start, size = place(tiling, view, rectangle, row, column), view.itemsize
                if not view.move:
                    offsets[index] = address(start) - address(scratch)
                elif index < program.inputs and not (is_alike and sources[index] == address(start)):
                    block, sources[index] = scratch + offsets[index], address(start)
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
