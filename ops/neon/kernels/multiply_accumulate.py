"""The GEMM microkernel's multiply-accumulate, for floats and bytes, on each instruction set.

The left factor is read in four-byte words: one float or four bytes. A word meets `substeps` rows
of packed weights. On Arm four words are loaded at once and used by lane, which saves loads.
"""

from numba import types

from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Value,
    VectorType,
    call_llvm,
    convert,
    fma,
    reinterpret,
    shuffle,
)
from edgepool.ops.neon.jit.vectors import load, pointer_to

WORDS_AT_ONCE = 4 if ISA.is_arm else 1
_TOP_BITS = -0x7F7F7F80


def _lane(vector: Value, lane: int) -> Value:
    return shuffle(vector, vector, [lane] * LANES)


def _as(vector: Value, element: types.Integer) -> Value:
    bits = vector.lanes * vector.element.bitwidth
    return reinterpret(vector, VectorType(element, bits // element.bitwidth))


class MultiplyAccumulate:
    accumulator, substeps, weight_bytes = "float32", 1, 4 * LANES

    def __init__(self, element: str) -> None:
        self.signed = element == "int8"

    def left(self, row: Value, words: int) -> list[Value]:
        """Loads `words` words of a row, and broadcasts a vector for each substep of each."""
        loaded = load(pointer_to(row, self.accumulator), lanes=words)
        return [_lane(loaded, word) for word in range(words)]

    def right(self, weights: Value) -> Value:
        return load(pointer_to(weights, self.accumulator))

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return fma(left, right, total)


class Dots(MultiplyAccumulate):
    """Dot products of four bytes.

    `sdot` takes signed inputs and VNNI unsigned ones, so inputs of the other type are offset by
    128.
    """

    accumulator = "int32"

    def left(self, row: Value, words: int) -> list[Value]:
        loaded = load(pointer_to(row, "int32"), lanes=words)
        if ISA.is_arm:
            return [_lane(loaded if self.signed else loaded ^ _TOP_BITS, i) for i in range(words)]
        return [_lane(loaded, 0) ^ _TOP_BITS if self.signed else _lane(loaded, 0)]

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        if not ISA.is_arm:
            return call_llvm("llvm.x86.avx512.vpdpbusd.512", total.kind, [total, left, right])
        left, right = _as(left, types.int8), _as(right, types.int8)
        name = "llvm.aarch64.neon.sdot"
        return call_llvm(name, total.kind, [total, right, left], total.kind, left.kind)


class Pairs(MultiplyAccumulate):
    """x86 without VNNI: the even bytes and then the odd ones as int16, which cannot saturate."""

    accumulator, substeps = "int32", 2

    def left(self, row: Value, words: int) -> list[Value]:
        pairs = _as(super().left(row, 1)[0], types.int16 if self.signed else types.uint16)
        return [(pairs << 8) >> 8, pairs >> 8]

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return total + call_llvm(name, total.kind, [left, _as(right, types.int16)])


class Widening(MultiplyAccumulate):
    """Neon without `sdot`: each byte in turn as int16, by `smlal`."""

    accumulator, substeps, weight_bytes = "int32", 4, 2 * LANES

    def left(self, row: Value, words: int) -> list[Value]:
        loaded = load(pointer_to(row, "int8" if self.signed else "uint8"), lanes=4 * words)
        widened = convert(loaded, types.int16)
        return [_lane(widened, byte) for byte in range(4 * words)]

    def right(self, weights: Value) -> Value:
        return load(pointer_to(weights, "int16"))

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return total + call_llvm("llvm.aarch64.neon.smull", total.kind, [right, left], total.kind)


METHODS = {"floats": MultiplyAccumulate, "dots": Dots, "pairs": Pairs, "widening": Widening}
