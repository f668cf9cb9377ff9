"""The GEMM microkernels that multiply bytes, and requantise their sums as they store them."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.value import (
    LANES,
    Value,
    VectorType,
    call_llvm,
    convert,
    reinterpret,
)
from edgepool.ops.neon.jit.vectors import load, pointer_to, store
from edgepool.ops.neon.kernels.epilogue import requantise
from edgepool.ops.neon.kernels.microkernel import RegisterTile, tiled

_TOP_BITS = -0x7F7F7F80


def _as(vector: Value, element: types.Integer) -> Value:
    bits = vector.lanes * vector.element.bitwidth
    return reinterpret(vector, VectorType(element, bits // element.bitwidth))


class _IntegerTile(RegisterTile):
    """Each panel's bias is followed by its scales."""

    def words(self, row: Value, count: int) -> Value:
        loaded = load(pointer_to(row, "int32"), lanes=count)
        return loaded if self.method.reads_as in ("", self.element) else loaded ^ _TOP_BITS

    def right(self, weights: Value) -> Value:
        lanes = LANES * len(self.method.interleave[0])
        return load(pointer_to(weights, self.method.packed), lanes=lanes)

    def fetch_residual(self, first: Value) -> None:
        """It adds none."""

    def store_row(self, at: Value, sums: list[Value]) -> None:
        panel, scales = self.panel, pointer_to(self.bias, "float32") + len(sums) * LANES
        for v, total in enumerate(sums):
            if self.result != "int32":
                real = convert(total, types.float32) * load(scales + v * LANES)
                total = requantise(real, panel.low, panel.high, panel.zero, self.result)
            store(pointer_to(panel.target.out + at, self.result) + v * LANES, total, self.counts[v])


class _Sdot(_IntegerTile):
    def left(self, row: Value, words: int) -> list[Value]:
        return self.each_lane(self.words(row, words))

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        operands = [total, right, _as(left, types.int8)]
        return call_llvm("llvm.aarch64.neon.sdot", total.kind, operands, total.kind, right.kind)


class _Vpdpbusd(_Sdot):
    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        operands = [total, left, _as(right, types.int32)]
        return call_llvm("llvm.x86.avx512.vpdpbusd.512", total.kind, operands)


class _Vpmaddwd(_IntegerTile):
    """The even bytes and then the odd ones as int16, which cannot saturate."""

    def left(self, row: Value, words: int) -> list[Value]:
        (word,) = self.each_lane(self.words(row, 1))
        pairs = _as(word, types.int16 if self.element == "int8" else types.uint16)
        return [(pairs << 8) >> 8, pairs >> 8]

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return total + call_llvm(name, total.kind, [left, right])


class _Smlal(_IntegerTile):
    """Each byte in turn as int16."""

    words_at_once = 2

    def left(self, row: Value, words: int) -> list[Value]:
        loaded = load(pointer_to(row, self.element), lanes=4 * words)
        return self.each_lane(convert(loaded, types.int16))

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return total + call_llvm("llvm.aarch64.neon.smull", total.kind, [right, left], total.kind)


_TILES = {"sdot": _Sdot, "vpdpbusd": _Vpdpbusd, "vpmaddwd": _Vpmaddwd, "smlal": _Smlal}


def gemm(vectors: int, method: str, element: str, result: str) -> Callable[..., None]:
    return tiled(_TILES[method], vectors, method, element, result)
