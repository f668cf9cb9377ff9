"""Elementwise programs, as formulas on blocks that stay in the first-level cache."""

import itertools
from collections.abc import Sequence

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.formulas import FORMULAS
from edgepool.ops.compiler.primitives import Instruction
from edgepool.ops.compiler.tensor import FLOAT32, DType, Shape, Tensor, memoised
from edgepool.ops.neon.jit.arguments import Formulas, Operation, TiledView, TileGrid
from edgepool.ops.neon.jit.calls import Call, RecordList
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Code
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.copying import mover, rectangles, tiling, view
from edgepool.ops.neon.workloads.layout import aligned, ceil_div, filled

_BLOCK_ELEMENTS = 1024
_TABLE_BYTES = 512
CONVERTING = {
    "RoundedProduct": "float32",
    "RoundedQuotient": "float32",
    "ShiftRight": "int32",
    "Clamp": "int32",
}
"""The formulas that quantised layers end in, whose kernels for this type can also give bytes."""

_SCALED = (
    "Add(Mul(Cast(ints),floats),floats)",
    "Add(Mul(Cast(Sub(ints,ints)),floats),floats)",
    "Add(Add(Mul(Mul(Cast(ints),floats),one),Mul(floats,one)),floats)",
)
_ENDINGS = ("{}", "Add({},floats)", "ReLu({})", "Gelu({})", "TanhGelu({})", "Swish({})")
_QUANTISING = ("RoundedQuotient(floats,one,one)", "RoundedProduct(Sub(floats,one),one,one)")
ROW_PROGRAMS = (
    *((ending.format(scaled), "float32") for scaled in _SCALED for ending in _ENDINGS),
    *itertools.product(_QUANTISING, ("int8", "uint8")),
)
"""The programs on either side of an integer product, which have a kernel each, and their results.

In each row, `ints` and `floats` are runs of int32 and float32, and `one` is a single float32.
"""

_LEAVES = {("int32", 1): "ints", ("float32", 1): "floats", ("float32", 0): "one"}
_SHORTEST_ROW = 32


def elementwise(builder: WorkloadBuilder, primitive: primitives.Elementwise) -> list[Call]:
    tensors = (*builder.op.inputs, builder.op.output)
    sides, strides, is_turned = rectangles(tensors[0].shape, *[x.strides for x in tensors])
    if call := _row_call(builder, primitive, sides, strides):
        return [call]
    tiles = tiling(builder, sides, is_turned, _BLOCK_ELEMENTS)
    views = [operand_view(builder, index, tiles, own) for index, own in enumerate(strides)]
    operations: list[Operation]
    operations, blocks, widest = _operations(primitive, *[x.dtype for x in builder.op.inputs])
    if builder.outgrows_caches and not views[-1].move:
        operations = [*operations[:-1], operations[-1]._replace(past_cache=True)]
    block_bytes = max(aligned(tiles.tile_rows * tiles.tile_columns * widest), _TABLE_BYTES)
    arguments = Formulas(
        tiles, views, len(views) - 1, operations, len(operations), blocks, block_bytes
    )
    parts = ceil_div(tiles.tiles, tiles.tiles_per_part)
    return [Call(kernel("elementwise.interpret"), arguments, parts, (blocks + 1) * block_bytes)]


def operand_view(
    builder: WorkloadBuilder, index: int, tiles: TileGrid, strides: Shape
) -> TiledView:
    is_output = index == len(builder.op.inputs)
    tensor = builder.op.output if is_output else builder.op.inputs[index]
    start, size = builder.output() if is_output else builder.input(index), tensor.dtype.itemsize
    rows, columns, (row, column) = tiles.tile_rows, tiles.tile_columns, strides[-2:]
    whole_rows = columns == tiles.columns
    if (column == 1 or columns == 1) and (rows == 1 or (whole_rows and row == columns)):
        return view(start, strides, size, Code())
    if tensor.is_constant and not any(strides[:-1]) and (whole_rows or not column):
        block = filled(rows * columns, dtype=tensor.dtype)  # Every tile sees the same values.
        one_row = Tensor(tensor.storage, (columns,), (column,), tensor.offset)
        block.reshape(rows, columns)[:] = one_row.array
        return view(Bytes(block), (0,) * len(strides), size, Code())
    sides = (columns, 1), (row, column)
    return view(
        start, strides, size, mover(size, rows, columns, *(sides if is_output else sides[::-1]))
    )


def _with_casts_apart(
    inputs: Sequence[DType], primitive: primitives.Elementwise
) -> tuple[list[Instruction], list[str]]:
    """The program and its registers' types. A formula for each pair of types would be too many."""
    registers, dtypes = list(range(len(inputs))), [x.name for x in inputs]
    program: list[Instruction] = []
    for i in primitive.program:
        arguments, result = tuple([registers[r] for r in i.arguments]), i.dtype.name
        own = "bool" if FORMULAS[i.function].is_test else dtypes[arguments[-1]]
        converts = CONVERTING.get(i.function) == own and result in ("int8", "uint8")
        if own != result and i.function != "Cast" and not converts:
            program.append(Instruction(i.function, arguments, np.dtype(own), i.a, i.b))
            dtypes.append(own)
            i = Instruction("Cast", (len(dtypes) - 1,), i.dtype)
        elif arguments != i.arguments:
            i = Instruction(i.function, arguments, i.dtype, i.a, i.b)
        program.append(i)
        registers.append(len(dtypes))
        dtypes.append(result)
    return program, dtypes


@memoised
def _as_row_program(
    primitive: primitives.Elementwise, *inputs: tuple[DType, int]
) -> tuple[tuple[str, str], list[int]] | None:
    """Its entry in `ROW_PROGRAMS` and the input at each leaf, given the inputs' column strides."""
    program, dtypes = _with_casts_apart([dtype for dtype, _ in inputs], primitive)
    terms = [(_LEAVES.get((x.name, stride), "?"), [i]) for i, (x, stride) in enumerate(inputs)]
    for i in program:
        parts = [terms[register] for register in i.arguments]
        if i.function in ("Add", "Mul"):
            parts.sort(key=lambda part: -len(part[0]))
        leaves = [leaf for _, own in parts for leaf in own]
        casts_otherwise = i.function == "Cast" and i.dtype != FLOAT32
        if casts_otherwise or len(leaves) > primitives.Elementwise.operands.stop:
            return None
        terms.append((f"{i.function}({','.join(text for text, _ in parts)})", leaves))
    variant = terms[-1][0], dtypes[-1]
    return (variant, terms[-1][1]) if variant in ROW_PROGRAMS else None


def _row_call(
    builder: WorkloadBuilder, primitive: primitives.Elementwise, sides: Shape, strides: list[Shape]
) -> Call | None:
    """One kernel for the whole program, which reads each operand where it lies."""
    inputs, y = builder.op.inputs, builder.op.output
    kinds = [(x.dtype, own[-1]) for x, own in zip(inputs, strides, strict=False)]
    if sides[-1] < _SHORTEST_ROW or not (found := _as_row_program(primitive, *kinds)):
        return None
    views = [view(builder.input(leaf), strides[leaf], 4, Code()) for leaf in found[1]]
    views.append(view(builder.output(), strides[-1], y.dtype.itemsize, Code()))
    tiles = tiling(builder, sides, False, 16 * _BLOCK_ELEMENTS)
    arguments = Formulas(tiles, views, len(views) - 1, [], 0, 0, 0)
    parts = ceil_div(tiles.tiles, tiles.tiles_per_part)
    return Call(kernel("elementwise.by_rows", *found[0]), arguments, parts, _TABLE_BYTES)


@memoised
def _operations(
    primitive: primitives.Elementwise, *inputs: DType
) -> tuple[RecordList[Operation], int, int]:
    """Allocates a block to each register, reusing dead ones so that few are in the cache.

    Also gives the number of blocks, and the size of the widest type.
    """
    program, dtypes = _with_casts_apart(inputs, primitive)
    last_use = {register: at for at, i in enumerate(program) for register in i.arguments}
    output, blocks = len(inputs), list(range(len(inputs)))
    operations = []
    for at, i in enumerate(program):
        alive = {block for register, block in enumerate(blocks) if last_use.get(register, -1) >= at}
        spare = next(block for block in range(output + 1, len(dtypes) + 2) if block not in alive)
        blocks.append(output if at == len(program) - 1 else spare)
        types = [dtypes[register] for register in (len(inputs) + at, *i.arguments)]
        code = kernel("elementwise.formula", i.function, *types)
        x, y, z = [*(blocks[register] for register in i.arguments), 0, 0][:3]
        operations.append(Operation(code, blocks[-1], x, y, z, i.a, i.b))
    return RecordList(operations), max(blocks) + 1, max(np.dtype(t).itemsize for t in dtypes)
