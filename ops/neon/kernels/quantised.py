"""Arithmetic that ends in bytes: requantising sums, adding quantised tensors, and tables."""

from collections.abc import Callable, Sequence

from numba import types

from edgepool.ops.neon.jit.arguments import Block, Depthwise, Finish, MicrokernelArguments
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import intrinsic
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    ROUNDER,
    Value,
    VectorType,
    as_type,
    at_least,
    at_most,
    call_llvm,
    clamp,
    convert,
    element_type,
    emit,
    operate,
    reinterpret,
    shuffle,
    whole,
)
from edgepool.ops.neon.jit.vectors import load, pointer_to, store, sweep
from edgepool.ops.neon.microkernels import ROUNDER_BITS

_VECTOR_BYTES = 4 * LANES


def recast(vector: Value, element: types.Integer) -> Value:
    """The same bits, as a vector of another type."""
    bits = vector.lanes * vector.element.bitwidth
    return reinterpret(vector, VectorType(element, bits // element.bitwidth))


def split(vector: Value, lanes: int) -> list[Value]:
    return [shuffle(vector, vector, range(at, at + lanes)) for at in range(0, vector.lanes, lanes)]


def joined(vectors: Sequence[Value]) -> Value:
    """The vectors end to end. The last is repeated to make their number a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return vectors[0]


def _saturated(levels: Value, result: str) -> Value:
    """Integers as bytes, halving their width at each step as the CPUs' instructions do."""
    for element in (types.int16, element_type(result))[levels.element == types.int16 :]:
        if ISA.is_arm:
            name = "llvm.aarch64.neon." + ("sqxtn" if element.signed else "sqxtun")
            kind = VectorType(element, 64 // element.bitwidth)
            filled = joined([levels] * max(kind.lanes // levels.lanes, 1))
            parts = [call_llvm(name, kind, [part], kind) for part in split(filled, kind.lanes)]
            levels = split(joined(parts), levels.lanes)[0]
        else:
            levels = convert(clamp(levels, element.minval, element.maxval), element)
    return levels


def requantised(
    total: Value, scale: Value, to: MicrokernelArguments | Depthwise | Finish, result: str
) -> Value:
    """`round(total * scale) + zero`, clamped, as bytes.

    For a "small" result the sums started from `ROUNDER_BITS`, so they are floats already. Such a
    one has an even zero point, fits int16, and is clamped only by its type.
    """
    kind, (result, _, is_small) = total.like(types.int32), result.partition(" ")
    if is_small:
        real = (reinterpret(total, scale.kind) - ROUNDER) * scale
        bits = reinterpret(real + (as_type(to.zero, types.float32) + ROUNDER), kind)
        return _saturated(convert(bits, types.int16) if ISA.is_arm else bits - ROUNDER_BITS, result)
    real = convert(total, types.float32) * scale
    low, high = (whole(as_type(bound, types.float32)) + to.zero for bound in (to.low, to.high))
    offset = as_type(ROUNDER_BITS - as_type(to.zero, types.int32), kind)
    if ISA.is_arm:
        bits = reinterpret(real + ROUNDER, kind)
        levels = call_llvm("llvm.ssub.sat", kind, [bits, offset], kind)
        return clamp(_saturated(levels, result), low, high)
    levels = reinterpret(at_least(real, to.low) + ROUNDER, kind) - offset
    return at_most(_saturated(levels, result), high)


def add(first: str, second: str, result: str) -> Callable[..., None]:
    """`clamp((a * x + b * y + offset) >> shift, low, high)`, with those six int32 at `z`."""
    lanes = max(2 * LANES, 16)

    @intrinsic
    def apply(block: Block) -> None:
        a, b, offset, shift, low, high = (pointer_to(block.z, "int32")[i] for i in range(6))
        for at, count in sweep(block.length, lanes):
            x, y = (
                convert(load(pointer_to(pointer, element) + at, count, lanes), types.int32)
                for pointer, element in ((block.x, first), (block.y, second))
            )
            total = x * a + offset + y * b
            levels = Value(emit().ashr(total.code, as_type(shift, total.kind).code), total.kind)
            stored = clamp(_saturated(levels, result), low, high)
            store(pointer_to(block.out, result) + at, stored, count)

    def kernel(block: Block, part: int, scratch: Bytes) -> None:
        apply(block)

    return kernel


def _by_tbl(rows: list[Value]) -> Callable[[Value], Value]:
    """Each instruction looks in 64 bytes, and leaves a lane alone if its index is beyond them."""

    def find(x: Value) -> Value:
        found = call_llvm("llvm.aarch64.neon.tbl4", x.kind, [*rows[:4], x], x.kind)
        for at in (4, 8, 12):
            operands = [found, *rows[at : at + 4], x - 16 * at]
            found = call_llvm("llvm.aarch64.neon.tbx4", x.kind, operands, x.kind)
        return found

    return find


def _by_pshufb(rows: list[Value]) -> Callable[[Value], Value]:
    """Each instruction looks in 16 bytes, and gives 0 for a negative index.

    So an index finds something in every row up to its own, and a row holds only how it differs
    from the one before. The two halves of the table share their indices.
    """
    name = "llvm.x86.avx2.pshuf.b" if LANES == 8 else "llvm.x86.avx512.pshuf.b.512"
    changes = [row ^ rows[i - 1] if i % 8 else row for i, row in enumerate(rows)]
    changes = [joined([row] * (_VECTOR_BYTES // 16)) for row in changes]

    def find(x: Value) -> Value:
        halves = [as_type(0, x.kind)] * 2
        for i in range(8):
            index = (x & 127) - 16 * i
            halves = [
                found ^ call_llvm(name, x.kind, [row, index])
                for found, row in zip(halves, changes[i::8], strict=True)
            ]
        return operate("where", x < 128, *halves)

    return find


def look_up() -> Callable[..., None]:
    """The entry of each byte of `x`, in the table of 256 bytes at `z`."""
    lanes = 2 * _VECTOR_BYTES if ISA.is_arm else _VECTOR_BYTES

    @intrinsic
    def apply(block: Block) -> None:
        rows = [load(block.z + at, lanes=16) for at in range(0, 256, 16)]
        find = (_by_tbl if ISA.is_arm else _by_pshufb)(rows)
        for at, count in sweep(block.length, lanes):
            found = [find(x) for x in split(load(block.x + at, count, lanes), _VECTOR_BYTES)]
            store(block.out + at, joined(found), count)

    def kernel(block: Block, part: int, scratch: Bytes) -> None:
        apply(block)

    return kernel
