"""Walks strided tensors tile by tile."""

from edgepool.ops.neon.jit.arguments import TiledView, TileGrid
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import jit


@jit
def ceil_div(total: int, each: int) -> int:
    return (total + each - 1) // each


@jit
def share(part: int, each: int, total: int) -> range:
    """The indices of the items that belong to one part."""
    return range(part * each, min(part * each + each, total))


@jit
def corner(tiling: TileGrid, tile: int) -> tuple[int, int, int]:
    """The rectangle that a tile is in, and its first row and column."""
    rest, across = divmod(tile, ceil_div(tiling.columns, tiling.tile_columns))
    rectangle, down = divmod(rest, ceil_div(tiling.rows, tiling.tile_rows))
    return rectangle, down * tiling.tile_rows, across * tiling.tile_columns


@jit
def place(tiling: TileGrid, view: TiledView, rectangle: int, row: int, column: int) -> Bytes:
    offset = row * view.row + column * view.column
    for axis in range(tiling.rank - 1, -1, -1):
        rectangle, index = divmod(rectangle, tiling.sides[axis])
        offset += index * view.strides[axis]
    return view.start + offset
