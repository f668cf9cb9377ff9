"""The GEMM microkernel: a register tile of some rows by a few vectors of packed weights."""

import itertools
import math
from collections.abc import Callable, Iterator

from edgepool.ops.neon.jit.arguments import MicrokernelArguments
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, either, intrinsic, loop, when
from edgepool.ops.neon.jit.value import ISA, LANES, Scalar, Value, at_least, at_most, fma, shuffle
from edgepool.ops.neon.jit.vectors import at_address, load, pointer_to, prefetch, reload, store
from edgepool.ops.neon.microkernels import MICROKERNELS

_CACHE_LINE = 64


class RegisterTile:
    """The sums of a tile, and the loops over its depth. A subclass loads, multiplies and stores.

    The left factor is read in words. On Arm several are loaded at once and used by lane,
    which saves loads.
    """

    words_at_once = 4 if ISA.is_arm else 1
    unrolled = 1

    def __init__(
        self, panel: MicrokernelArguments, rows: int, vectors: int, variant: tuple[str, ...]
    ) -> None:
        name, self.element, self.result = variant
        self.panel, self.method = panel, MICROKERNELS[name]
        self.lanes = lanes = self.method.lanes(ISA)
        self.bias = pointer_to(panel.bias, self.method.accumulator)
        starts = [self.bias + vector * lanes for vector in range(vectors)]
        self.sums = [[Cell(self.start(start)) for start in starts] for _ in range(rows)]
        self.weights = Cell(pointer_to(panel.weights, "uint8"))

    def start(self, bias: Value) -> Value:
        return reload(bias, self.lanes)

    @staticmethod
    def short_heights(rows: int) -> tuple[int, ...]:
        """The heights of the tiles for a short remainder, in rising order."""
        return (rows // 2,)

    def accumulate(self, first: Value, ahead: Cell, pace: Value) -> None:
        """Sums over all taps, and prefetches the next slice's weights at `pace` bytes a word."""
        panel, at_once, step = self.panel, self.words_at_once, self.method.step_words
        start, size = panel.rows.shift, self.method.word
        each_turn = at_once * self.unrolled
        middle, stop = start + size * (panel.depth & -each_turn), start + size * panel.depth
        for tap in loop(0, panel.taps):
            table = panel.rows.table + (tap * panel.rows.pitch + first)
            rows = [at_address(table[row], "uint8") for row in range(len(self.sums))]
            for word in loop(start, middle, size * each_turn):
                for later in range(0, size * each_turn, size * at_once):
                    prefetch(ahead.value, level=2)
                    ahead.value += pace * at_once
                    self.multiply([row + word + later for row in rows], at_once)
            if each_turn > step:
                for word in loop(middle, stop, size * step):
                    self.multiply([row + word for row in rows], step)

    def multiply(self, rows: list[Value], words: int) -> None:
        left: dict[int, list[Value]] = {}
        for packed_row in range(words // self.method.step_words * len(self.method.interleave)):
            right = self.next_weights()
            for index, sums in enumerate(self.sums):
                if index not in left:
                    left[index] = self.left(rows[index], words)
                for total, vector in zip(sums, right, strict=True):
                    total.value = self.add_product(total.value, left[index][packed_row], vector)

    def next_weights(self) -> list[Value]:
        """Loads the vectors of one packed row."""
        method, vectors, weights = self.method, len(self.sums[0]), self.weights.value
        nbytes = self.lanes * method.word_bytes * method.step_words // len(method.interleave)
        self.weights.value += vectors * nbytes
        return [self.right(weights + v * nbytes) for v in range(vectors)]

    def each_lane(self, vector: Value) -> list[Value]:
        return [shuffle(vector, vector, [lane] * self.lanes) for lane in range(vector.lanes)]

    def left(self, row: Value, words: int) -> list[Value]:
        """Loads `words` words of a row, and gives a vector for each packed row that they meet."""
        return self.each_lane(load(pointer_to(row, self.element), lanes=words))

    def right(self, weights: Value) -> Value:
        lanes = self.lanes * len(self.method.interleave[0])
        return load(pointer_to(weights, self.method.packed), lanes=lanes)

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return fma(left, right, total)

    def store(self, first: Value) -> None:
        raise NotImplementedError


class _FloatTile(RegisterTile):
    unrolled = 1 if ISA.is_arm else 4  # A core predicts where a loop of few turns ends.

    @staticmethod
    def short_heights(rows: int) -> tuple[int, ...]:
        return (2, 4) if ISA.is_arm else (rows // 2,)

    def accumulate(self, first: Value, ahead: Cell, pace: Value) -> None:
        """Prefetches the residual first, which was computed long ago and is seldom in the cache."""
        target, width = self.panel.target, 4 * LANES * len(self.sums[0])
        with when(target.adds_residual):
            for row in loop(first, first + len(self.sums)):
                for at in range(0, width, _CACHE_LINE):
                    prefetch(target.residual + (row * target.stride + at))
                    prefetch(target.out + (row * target.stride + at))
        super().accumulate(first, ahead, pace)

    def store(self, first: Value) -> None:
        """Nearly all tiles are whole, and their stores need no test for each row and vector."""
        panel, target, vectors = self.panel, self.panel.target, len(self.sums[0])
        is_tall = first + len(self.sums) <= panel.rows.height
        for is_whole in either(is_tall & (panel.width >= vectors * self.lanes)):
            with when(target.adds_residual):
                for total, place, count in self._places(target.residual, first, is_whole):
                    total.value += load(place, count, self.lanes)
            self._clamp()
            for total, place, count in self._places(target.out, first, is_whole):
                store(place, total.value, count)

    def _places(
        self, matrix: Bytes, first: Value, is_whole: bool
    ) -> Iterator[tuple[Cell, Value, Scalar | None]]:
        """Each sum that lies within a matrix, its place there, and its lanes unless all count."""
        panel = self.panel
        for index, sums in enumerate(self.sums):
            with when(is_whole or first + index < panel.rows.height, likely=True):
                row = pointer_to(matrix + (first + index) * panel.target.stride, self.result)
                for v, total in enumerate(sums):
                    is_full = is_whole or total is not sums[-1]
                    yield (
                        total,
                        row + v * self.lanes,
                        None if is_full else panel.width - v * self.lanes,
                    )

    def _clamp(self) -> None:
        low, high = self.panel.low, self.panel.high
        sides = (at_least, low, low > -math.inf), (at_most, high, high < math.inf)
        for bounded, bound, is_finite in sides:
            with when(is_finite):
                for total in itertools.chain(*self.sums):
                    total.value = bounded(total.value, bound)


class _HalfTile(_FloatTile):
    words_at_once, unrolled = 8 if ISA.is_arm else 1, 1


def tiled(kind: type[RegisterTile], vectors: int, *variant: str) -> Callable[..., None]:
    """The indirection buffer is padded to whole tiles. A lower tile takes a short remainder."""
    rows = MICROKERNELS[variant[0]].tile_rows(ISA)[vectors - 1]
    short = kind.short_heights(rows)

    @intrinsic
    def tiles(arguments: MicrokernelArguments, pace: Value) -> None:
        ahead = Cell(pointer_to(arguments.weights + arguments.weight_bytes, "uint8"))

        def tile(first: Value, height: int) -> None:
            registers = kind(arguments, height, vectors, variant)
            registers.accumulate(first, ahead, pace)
            registers.store(first)

        done = Cell(pace * 0)
        for first in loop(0, arguments.rows.height - short[-1], rows):
            tile(first, rows)
            done.value = first + rows
        left = arguments.rows.height - done.value
        for lower, height in itertools.pairwise((0, *short)):
            with when((left > lower) & (left <= height)):
                tile(done.value, height)

    def kernel(arguments: MicrokernelArguments, part: int, scratch: Bytes) -> None:
        words = (arguments.rows.height + rows - 1) // rows * arguments.taps * arguments.depth
        tiles(arguments, min(arguments.weight_bytes // words + 1, _CACHE_LINE))

    return kernel


def gemm(vectors: int, method: str, element: str, result: str) -> Callable[..., None]:
    return tiled(_HalfTile if method == "halves" else _FloatTile, vectors, method, element, result)
