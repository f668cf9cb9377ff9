"""Copies between strided views."""

import math

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.tensor import Shape, coalesce, memoised, memory_order
from edgepool.ops.neon.jit.arguments import Copying, TiledView, TileGrid
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Code
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import ceil_div, evened, longs

_TILE_ELEMENTS = 2**14
_MOST_WOVEN = 4
_FEW_ROWS, _FEW_ELEMENTS = 8, 256
"""A rectangle as small as this takes longer to find than to copy."""


def mover(
    itemsize: int, rows: int, columns: int, source: Shape, target: Shape, past_cache: bool = False
) -> Code:
    """The kernel for a rectangle, by its (row, column) strides in elements on both sides."""
    method, parameter = "element", int(rows > columns)
    if target[1] == 1 and source[0] == 1 and source[1] != 1 and rows > 1:
        if 1 < columns <= _MOST_WOVEN and target[0] == columns:
            method, parameter = "weave", columns
        elif min(rows, columns) >= instruction_set().lanes:
            method, parameter = "turn", int(past_cache)
    if method == "element" and target[1] == 1 and source[1] in (0, 1, 2) and columns > 1:
        method, parameter = "row", source[1]
    return kernel("copying.move", itemsize, method, parameter)


@memoised
def rectangles(shape: Shape, *strides: Shape) -> tuple[Shape, list[Shape], bool]:
    """Orders axes so that the last two make a good rectangle, and says if a view is transposed."""
    sides, merged = coalesce(shape, strides)
    if len(sides) == 1:
        return (1, *sides), [(0, *s) for s in merged], False
    turned = next((s.index(1) for s in merged if s[-1] not in (0, 1) and 1 in s), None)
    rows = len(sides) - 2 if turned is None else turned
    if turned is None and sides[-2] < _FEW_ROWS and sides[-2] * sides[-1] < _FEW_ELEMENTS:
        rows = next((axis for axis in range(rows, -1, -1) if sides[axis] >= _FEW_ROWS), rows)
    order = [*(axis for axis in range(len(sides) - 1) if axis != rows), rows, -1]
    ordered = [tuple(s[i] for i in order) for s in merged]
    return tuple(sides[i] for i in order), ordered, turned is not None


def tiling(builder: WorkloadBuilder, sides: Shape, is_turned: bool, elements: int) -> TileGrid:
    """Tiles of at most `elements`: squarish if a view is transposed, else of whole rows."""
    *outer, rows, columns = sides
    widest = max(math.isqrt(elements), elements // rows) if is_turned else elements
    tile_columns = evened(columns, widest, instruction_set().lanes)
    tile_rows = min(rows, max(elements // tile_columns, 1))
    if (lanes := instruction_set().lanes) < tile_rows < rows:
        tile_rows -= tile_rows % lanes
    tiles = math.prod(outer) * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
    each = builder.per_part(tiles, tile_rows * tile_columns)
    return TileGrid(
        longs(tuple(outer)), len(outer), rows, columns, tile_rows, tile_columns, tiles, each
    )


def view(start: Bytes, strides: Shape, itemsize: int, move: Code) -> TiledView:
    steps = tuple([stride * itemsize for stride in strides])
    return TiledView(start, longs(steps[:-2]), steps[-2], steps[-1], itemsize, move)


def copy_call(
    builder: WorkloadBuilder,
    shape: Shape,
    itemsize: int,
    source: tuple[Bytes, Shape],
    target: tuple[Bytes, Shape],
) -> Call:
    """A strided copy. `source` and `target` each give a first element and strides."""
    order = memory_order(shape, target[1])
    shape, *strides = (
        tuple([own[axis] for axis in order]) for own in (shape, source[1], target[1])
    )
    shape, strides = coalesce(shape, strides)
    run, is_run = shape[-1], len(shape) > 1 and all(own[-1] == 1 for own in strides)
    is_word = is_run and run * itemsize in (2, 4, 8)
    if is_word and not any(n % run for own in strides for n in own[:-1]):
        shape, itemsize = shape[:-1], run * itemsize  # A short run moves as one wide element.
        strides = [tuple(n // run for n in own[:-1]) for own in strides]
    sides, (reads, writes), is_turned = rectangles(shape, *strides)
    tiles = tiling(builder, sides, is_turned, _TILE_ELEMENTS)
    move = mover(
        itemsize,
        tiles.tile_rows,
        tiles.tile_columns,
        reads[-2:],
        writes[-2:],
        builder.outgrows_caches,
    )
    arguments = Copying(
        tiles, view(source[0], reads, itemsize, move), view(target[0], writes, itemsize, move)
    )
    return Call(kernel("copying.copy"), arguments, ceil_div(tiles.tiles, tiles.tiles_per_part))


def copy(builder: WorkloadBuilder, primitive: primitives.Copy) -> list[Call]:
    size, calls = builder.op.output.dtype.itemsize, []
    for index, (strides, offset) in enumerate(primitive.places):
        x, target = builder.op.inputs[index], (builder.output().at(offset * size), strides)
        calls.append(copy_call(builder, x.shape, size, (builder.input(index), x.strides), target))
    return calls
