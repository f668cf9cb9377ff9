"""Copies, transposes and broadcasts."""

from collections.abc import Callable

from edgepool.ops.neon.jit.arguments import Copying, Move
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, either, intrinsic, loop
from edgepool.ops.neon.jit.value import LANES, Value, operate, shuffle
from edgepool.ops.neon.jit.vectors import (
    copy_run,
    load,
    load_every,
    pointer_to,
    prefetch,
    store,
    stream,
    sweep,
    transposed,
)
from edgepool.ops.neon.kernels.tiling import corner, place, share


class _Rectangle:
    def __init__(self, move: Move, itemsize: int) -> None:
        self.move, self.itemsize = move, itemsize

    def source(self, row: Value | int, column: Value | int) -> Value:
        at = row * self.move.source_row + column * self.move.source_column
        return pointer_to(self.move.source + at, f"uint{8 * self.itemsize}")

    def target(self, row: Value | int, column: Value | int) -> Value:
        at = row * self.move.target_row + column * self.move.target_column
        return pointer_to(self.move.target + at, f"uint{8 * self.itemsize}")


def _by_element(r: _Rectangle, is_tall: int) -> None:
    """Copies one element at a time, with the longer side as the inner loop."""
    for outer in loop(0, r.move.columns if is_tall else r.move.rows):
        for inner in loop(0, r.move.rows if is_tall else r.move.columns):
            row, column = (inner, outer) if is_tall else (outer, inner)
            store(r.target(row, column), load(r.source(row, column), lanes=1))


def _by_row(r: _Rectangle, stride: int) -> None:
    """Copies row by row to contiguous columns, from columns `stride` elements apart."""
    for row in loop(0, r.move.rows):
        source, target = r.source(row, 0), r.target(row, 0)
        if stride == 1:
            copy_run(target, source, r.move.columns)
        else:
            for at, count in sweep(r.move.columns):
                store(target + at, load_every(source + at * stride, stride, count), count)


def _turn(r: _Rectangle, past_cache: int) -> None:
    """Transposes in squares of vectors, of which the last on each axis overlaps the one before.

    The source is column-major and the target row-major.
    """
    last_row, last_column = r.move.rows - LANES, r.move.columns - LANES
    for has_squares in either((last_row >= 0) & (last_column >= 0)):
        if not has_squares:
            _by_element(r, False)
            continue
        for down in loop(0, r.move.rows, LANES):
            for across in loop(0, r.move.columns, LANES):
                row = operate("minimum", down, last_row)
                column = operate("minimum", across, last_column)
                square = [load(r.source(row, column + i)) for i in range(LANES)]
                for i, vector in enumerate(transposed(square)):
                    prefetch(r.source(row + 4 * LANES, column + i))
                    stream(r.target(row + i, column), vector, None, past_cache)


def _weave(r: _Rectangle, columns: int) -> None:
    """Interleaves up to four planes into channels, as when a photo goes from NCHW to NHWC."""
    for row, count in sweep(r.move.rows):
        planes = [load(r.source(row, min(i, columns - 1)), count) for i in range(4)]
        halves = (shuffle(a, b, range(2 * LANES)) for a, b in (planes[:2], planes[2:]))
        picks = [LANES * (i % columns) + i // columns for i in range(LANES * columns)]
        woven = shuffle(next(halves), next(halves), picks)
        store(r.target(row, 0), woven, None if count is None else count * columns)


_METHODS = {"element": _by_element, "row": _by_row, "turn": _turn, "weave": _weave}


def move(itemsize: int, method: str, parameter: int) -> Callable[..., None]:
    @intrinsic
    def rectangle(arguments: Move) -> None:
        _METHODS[method](_Rectangle(arguments, itemsize), parameter)

    def kernel(arguments: Move, part: int, scratch: Bytes) -> None:
        rectangle(arguments)

    return kernel


def copy() -> Callable[..., None]:
    def kernel(arguments: Copying, part: int, scratch: Bytes) -> None:
        tiling, source, target = arguments
        for tile in share(part, tiling.tiles_per_part, tiling.tiles):
            rectangle, row, column = corner(tiling, tile)
            piece = Move(
                place(tiling, source, rectangle, row, column),
                source.row,
                source.column,
                place(tiling, target, rectangle, row, column),
                target.row,
                target.column,
                min(tiling.tile_rows, tiling.rows - row),
                min(tiling.tile_columns, tiling.columns - column),
            )
            call(source.move, piece)

    return kernel
