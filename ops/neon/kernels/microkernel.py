"""The GEMM microkernel: a register tile of some rows by a few vectors of packed weights."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.arguments import MicrokernelArguments
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import Cell, intrinsic, loop, when
from edgepool.ops.neon.jit.value import ISA, LANES, Value, clamp, convert
from edgepool.ops.neon.jit.vectors import at_address, load, pointer_to, prefetch, store
from edgepool.ops.neon.kernels.epilogue import requantise
from edgepool.ops.neon.kernels.multiply_accumulate import METHODS, WORDS_AT_ONCE, MultiplyAccumulate

_CACHE_LINE = 64


class _Tile:
    def __init__(
        self, panel: MicrokernelArguments, method: MultiplyAccumulate, rows: int, vectors: int
    ) -> None:
        self.panel, self.method = panel, method
        self.bias = pointer_to(panel.bias, method.accumulator)
        start = [load(self.bias + vector * LANES) for vector in range(vectors)]
        self.sums = [[Cell(vector) for vector in start] for _ in range(rows)]
        self.weights = Cell(pointer_to(panel.weights, "uint8"))

    def fetch_residual(self, first: Value) -> None:
        """Prefetches the residual, which was computed long ago and is seldom in the cache."""
        panel, width = self.panel, 4 * LANES * len(self.sums[0])
        with when(panel.target.adds_residual):
            for row in loop(first, first + len(self.sums)):
                for at in range(0, width, _CACHE_LINE):
                    prefetch(panel.target.residual + (row * panel.target.stride + at))
                    prefetch(panel.target.out + (row * panel.target.stride + at))

    def accumulate(self, first: Value, ahead: Cell, pace: Value) -> None:
        """Sums over all taps, and prefetches the next slice's weights at `pace` bytes a word."""
        panel = self.panel
        at_once = WORDS_AT_ONCE if self.method.substeps == 1 else max(WORDS_AT_ONCE // 2, 1)
        whole = panel.depth & -at_once
        for tap in loop(0, panel.taps):
            table = panel.rows.table + (tap * panel.rows.pitch + first)
            rows = [at_address(table[row], "uint8") for row in range(len(self.sums))]
            for word in loop(panel.rows.shift, panel.rows.shift + 4 * whole, 4 * at_once):
                prefetch(ahead.value, level=2)
                ahead.value += pace * at_once
                self._multiply_words([row + word for row in rows], at_once)
            if at_once > 1:
                for word in loop(
                    panel.rows.shift + 4 * whole, panel.rows.shift + 4 * panel.depth, 4
                ):
                    self._multiply_words([row + word for row in rows], 1)

    def _multiply_words(self, rows: list[Value], words: int) -> None:
        method, vectors = self.method, len(self.sums[0])
        left: dict[int, list[Value]] = {}
        for substep in range(words * method.substeps):
            weights = self.weights.value
            right = [method.right(weights + v * method.weight_bytes) for v in range(vectors)]
            self.weights.value += vectors * method.weight_bytes
            for index, sums in enumerate(self.sums):
                if index not in left:
                    left[index] = method.left(rows[index], words)
                for total, vector in zip(sums, right, strict=True):
                    total.value = method.add_product(total.value, left[index][substep], vector)

    def store(self, first: Value, result: str) -> None:
        panel, vectors = self.panel, len(self.sums[0])
        counts = [None] * (vectors - 1) + [panel.width - (vectors - 1) * LANES]
        for index, sums in enumerate(self.sums):
            at = (first + index) * panel.target.stride
            with when(first + index < panel.rows.height, likely=True):
                if result == "float32":
                    with when(panel.target.adds_residual):
                        residual = pointer_to(panel.target.residual + at, result)
                        for v, total in enumerate(sums):
                            total.value += load(residual + v * LANES, counts[v])
                for v, total in enumerate(sums):
                    out = pointer_to(panel.target.out + at, result) + v * LANES
                    store(out, self._finished(total.value, vectors + v, result), counts[v])

    def _finished(self, total: Value, scale_at: int, result: str) -> Value:
        panel = self.panel
        if result == "float32":
            return clamp(total, panel.low, panel.high)
        if result == "int32":
            return total
        scale = load(pointer_to(self.bias, "float32") + scale_at * LANES)
        real = convert(total, types.float32) * scale
        return requantise(real, panel.low, panel.high, panel.zero, result)


def gemm(vectors: int, method: str, element: str, result: str) -> Callable[..., None]:
    """The indirection buffer is padded to whole tiles. A half tile takes a short remainder."""
    rows = ISA.tile_rows[vectors - 1]

    @intrinsic
    def tiles(arguments: MicrokernelArguments, pace: Value) -> None:
        ahead = Cell(pointer_to(arguments.weights + arguments.weight_bytes, "uint8"))

        def tile(first: Value, height: int) -> None:
            registers = _Tile(arguments, METHODS[method](element), height, vectors)
            registers.fetch_residual(first)
            registers.accumulate(first, ahead, pace)
            registers.store(first, result)

        done = Cell(pace * 0)
        for first in loop(0, arguments.rows.height - rows // 2, rows):
            tile(first, rows)
            done.value = first + rows
        with when(done.value < arguments.rows.height):
            tile(done.value, rows // 2)

    def kernel(arguments: MicrokernelArguments, part: int, scratch: Bytes) -> None:
        words = (arguments.rows.height + rows - 1) // rows * arguments.taps * arguments.depth
        tiles(arguments, min(arguments.weight_bytes // words + 1, _CACHE_LINE))

    return kernel
