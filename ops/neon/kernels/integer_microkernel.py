"""The GEMM microkernels that multiply bytes, and requantise their sums as they store them."""

from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types

from edgepool.ops.neon.jit.arguments import MicrokernelArguments
from edgepool.ops.neon.jit.simd import Cell, either, loop
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Value,
    as_type,
    at_most,
    convert,
    element_type,
    emit,
    shuffle,
)
from edgepool.ops.neon.jit.vectors import at_address, load, pointer_to, splat, store
from edgepool.ops.neon.kernels import byte_products as products
from edgepool.ops.neon.kernels.microkernel import RegisterTile, tiled
from edgepool.ops.neon.kernels.quantised import joined, recast, requantised, split

_TOP_BITS = -0x7F7F7F80


class _IntegerTile(RegisterTile):
    """Each panel's bias is followed by its scales."""

    def words(self, row: Value, count: int) -> Value:
        return self.as_read(load(pointer_to(row, "int32"), lanes=count))

    def as_read(self, words: Value) -> Value:
        return words if self.method.reads_as in ("", self.element) else words ^ _TOP_BITS

    def left(self, row: Value, words: int) -> list[Value]:
        if ISA.is_arm:
            return self.each_lane(self.words(row, words))
        source = pointer_to(row, "int32")
        return [self.as_read(self.each_lane(load(source + i, lanes=1))[0]) for i in range(words)]

    def totals(self) -> list[list[Value]]:
        return [[total.value for total in sums] for sums in self.sums]

    def store(self, first: Value) -> None:
        """Stores each row at once. Those past the end go to the last, which is then written over.

        So no branch comes between the rows, and an in-order core overlaps their latencies.
        """
        panel, vectors = self.panel, len(self.sums[0])
        rows = [joined(totals) for totals in self.totals()]
        if self.result != "int32":
            scales = pointer_to(self.bias, "float32") + vectors * LANES
            scale = joined([load(scales + v * LANES) for v in range(vectors)])
            rows = [
                products.kept_whole(requantised(row, scale, panel, self.result)) for row in rows
            ]
        is_tall, stride = first + len(rows) <= panel.rows.height, panel.target.stride
        for is_whole in either(is_tall & (panel.width >= rows[0].lanes)):
            start = panel.target.out + first * stride
            for index, row in reversed(list(enumerate(rows))):
                below = index if is_whole else at_most(panel.rows.height - 1 - first, index)
                out = pointer_to(start + below * stride, str(row.element))
                store(out, row, None if is_whole else panel.width)


class _Sdot(_IntegerTile):
    add_product = staticmethod(products.sdot)


class _SdotA55(_IntegerTile):
    """For the Cortex-A55, which can load 64 bits beside an `sdot`, but not 128.

    So weights come in halves, two vectors ahead of their use, a step after each `sdot`. That
    core runs them in order, and would stall in the order that LLVM chooses.
    """

    def __init__(
        self, panel: MicrokernelArguments, rows: int, vectors: int, variant: tuple[str, ...]
    ) -> None:
        super().__init__(panel, rows, vectors, variant)
        halves = pointer_to(self.weights.value, "int64")
        self.ready = Cell(load(halves, lanes=2))
        self.low, self.high = Cell(load(halves + 2, lanes=1)), Cell(halves[3])

    def start(self, bias: Value) -> Value:
        return load(bias)

    def _fetch(self, halves: Value) -> Iterator[None]:
        low, high = self.low.value, self.high.value
        self.high.value = halves[1]
        yield
        self.low.value = load(halves, lanes=1)
        yield
        both = shuffle(low, low, [0, 1])
        code = emit().insert_element(both.code, products.pinned(high).code, ir.IntType(32)(1))
        self.ready.value = products.pinned(Value(code, both.kind))

    def multiply(self, rows: list[Value], words: int) -> None:
        halves, vectors = pointer_to(self.weights.value, "int64"), len(self.sums[0])
        self.weights.value += 16 * words * vectors
        left = [self.left(row, words) for row in rows]
        for index in range(words * vectors):
            (word, v), right = divmod(index, vectors), self.ready.value
            fetching = self._fetch(halves + 2 * (index + 2))
            for own, sums in zip(left, self.sums, strict=True):
                total = products.pinned(sums[v].value)
                sums[v].value = products.pinned(products.sdot(total, own[word], right))
                next(fetching, None)
            list(fetching)


class _Vpdpbusd(_IntegerTile):
    add_product = staticmethod(products.vpdpbusd)


class _Smmla(_IntegerTile):
    """A pair of rows keeps each vector of columns as two squares of sums."""

    def __init__(
        self, panel: MicrokernelArguments, rows: int, vectors: int, variant: tuple[str, ...]
    ) -> None:
        super().__init__(panel, rows, vectors, variant)
        for sums, totals in zip(self.sums, self.totals(), strict=True):
            for cell, total in zip(sums, totals, strict=True):
                cell.value = total

    def totals(self) -> list[list[Value]]:
        """Exchanges rows for squares, which undoes itself."""
        held = super().totals()
        return [
            [shuffle(a, b, picks) for a, b in zip(upper, lower, strict=True)]
            for upper, lower in zip(held[::2], held[1::2], strict=True)
            for picks in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def multiply(self, rows: list[Value], words: int) -> None:
        loaded = [self.words(row, words) for row in rows]
        for at in range(0, words, 2):
            picks = at, at + 1, words + at, words + at + 1
            pairs = [shuffle(a, b, picks) for a, b in zip(loaded[::2], loaded[1::2], strict=True)]
            for v, right in enumerate(self.next_weights()):
                for index, sums in enumerate(self.sums):
                    left = recast(pairs[index // 2], element_type(self.element))
                    sums[v].value = products.smmla(sums[v].value, left, split(right, 16)[index % 2])


class _Smull(_IntegerTile):
    """Two products are summed in int16, which holds them unless both weights are -128."""

    words_at_once = 2

    def multiply(self, rows: list[Value], words: int) -> None:
        loaded = [recast(self.words(row, words), types.int16) for row in rows]
        for word in range(words):
            weights = list(zip(self.next_weights(), self.next_weights(), strict=True))
            for pairs, sums in zip(loaded, self.sums, strict=True):
                x, y = (recast(v, types.int8) for v in self.each_lane(pairs)[2 * word :][:2])
                for total, (a, b) in zip(sums, weights, strict=True):
                    both = products.smull(x, a) + products.smull(y, b)
                    total.value = products.sadalp(total.value, both)


class _Smlal(_IntegerTile):
    """Each byte in turn as int16."""

    words_at_once = 2
    add_product = staticmethod(products.smlal)

    def left(self, row: Value, words: int) -> list[Value]:
        loaded = load(pointer_to(row, self.element), lanes=4 * words)
        return self.each_lane(convert(loaded, types.int16))


class _Vpmaddwd(_IntegerTile):
    """The even bytes and then the odd ones as int16."""

    def multiply(self, rows: list[Value], words: int) -> None:
        weights = list(zip(self.next_weights(), self.next_weights(), strict=True))
        for row, sums in zip(rows, self.sums, strict=True):
            (word,) = self.left(row, 1)
            pairs = recast(word, types.int16 if self.element == "int8" else types.uint16)
            even, odd = (pairs << 8) >> 8, pairs >> 8
            for total, (a, b) in zip(sums, weights, strict=True):
                total.value = products.vpmaddwd(products.vpmaddwd(total.value, even, a), odd, b)


class _Shorts(_IntegerTile):
    """The left factor is int16 already. Each word is loaded just before its use."""

    words_at_once = 2

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return products.vpmaddwd(total, left, right)

    def multiply(self, rows: list[Value], words: int) -> None:
        for word in range(words):
            super().multiply([row + 4 * word for row in rows], 1)


class _Vpmaddubsw7Bits(_Shorts):
    """int16 holds the sum of any two products by such weights."""

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        ones = splat(1, "int16", 2 * LANES)
        return products.vpmaddwd(total, products.vpmaddubsw(left, right), ones)


class _Vpmaddubsw(_IntegerTile):
    """Four products, two from each of two words, are summed in int16.

    What those sums could not hold follows the panel's weights, as a count and that many extra
    steps. Each has a packed row that holds its tap and offset, and two of weights.
    """

    words_at_once = 2

    def accumulate(self, first: Value, ahead: Cell, pace: Value) -> None:
        super().accumulate(first, ahead, pace)
        left = self.panel.rows
        for _ in loop(0, self._numbers()[0]):
            tap, offset = self._numbers()
            table = left.table + (tap * left.pitch + first)
            starts = [at_address(table[row], "uint8") for row in range(len(self.sums))]
            self.multiply([start + (offset + left.shift) for start in starts], 2)

    def _numbers(self) -> list[Value]:
        numbers = pointer_to(self.weights.value, "int32")
        self.next_weights()
        return [as_type(numbers[i], types.int64) for i in range(2)]

    def multiply(self, rows: list[Value], words: int) -> None:
        weights = list(zip(*[self.next_weights() for _ in range(words)], strict=True))
        for row, sums in zip(rows, self.sums, strict=True):
            left = self.left(row, words)
            for total, right in zip(sums, weights, strict=True):
                first, *others = map(products.vpmaddubsw, left, right)
                ones = splat(1, "int16", 2 * LANES)
                total.value = products.vpmaddwd(total.value, sum(others, first), ones)


_TILES = {
    "smmla": _Smmla,
    "sdot_a55": _SdotA55,
    "sdot": _Sdot,
    "smull": _Smull,
    "smlal": _Smlal,
    "vpdpbusd": _Vpdpbusd,
    "vpmaddubsw": _Vpmaddubsw,
    "vpmaddubsw_7_bits": _Vpmaddubsw7Bits,
    "vpmaddwd": _Vpmaddwd,
    "shorts": _Shorts,
}


def gemm(vectors: int, method: str, element: str, result: str) -> Callable[..., None]:
    return tiled(_TILES[method], vectors, method, element, result)
