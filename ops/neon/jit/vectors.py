"""Loading, storing and rearranging vectors. A `count` below the width touches only that many."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from edgepool.ops.neon.jit.simd import Cell, either, intrinsic, loop, when
from edgepool.ops.neon.jit.value import (
    ISA,
    LANES,
    Scalar,
    Value,
    VectorType,
    as_type,
    call_llvm,
    element_type,
    emit,
    llvm_type,
    operate,
    reinterpret,
    shuffle,
)

_MASKS_ARE_FREE = ISA.name.startswith("avx512")


def pointer_to(pointer: Any, element: str) -> Value:
    """The same address, for another type. A bool in memory is a byte."""
    return reinterpret(pointer, types.CPointer(element_type(element.replace("bool", "uint8"))))


def at_address(address: Value, element: str) -> Value:
    kind = types.CPointer(element_type(element))
    return Value(emit().inttoptr(address.code, llvm_type(kind)), kind)


@intrinsic
def address(pointer: Value) -> Value:
    return Value(emit().ptrtoint(pointer.code, ir.IntType(64)), types.int64)


@intrinsic
def floats(pointer: Value) -> Value:
    return pointer_to(pointer, "float32")


@intrinsic
def longs(pointer: Value) -> Value:
    return pointer_to(pointer, "int64")


@intrinsic
def as_bytes(pointer: Value) -> Value:
    return pointer_to(pointer, "uint8")


def splat(value: Any, element: str = "float32", lanes: int = LANES) -> Value:
    return as_type(value, VectorType(element_type(element), lanes))


def lane_numbers(element: str = "int32", lanes: int = LANES) -> Value:
    kind = VectorType(element_type(element), lanes)
    return Value(ir.Constant(llvm_type(kind), list(range(lanes))), kind)


def first_lanes(count: Any, lanes: int = LANES) -> Value:
    """A mask of the first `count` lanes. The count may be negative, or more than the width."""
    return operate("less", lane_numbers(lanes=lanes), count)


def load(pointer: Any, count: Any = None, lanes: int = LANES) -> Value:
    """Loads a vector, or only its first `count` lanes with zeros in the others."""
    kind = VectorType(pointer.kind.dtype, lanes)
    source = reinterpret(pointer, types.CPointer(kind))
    if count is None:
        return Value(emit().load(source.code, align=1), kind)
    loaded = Cell(as_type(0, kind))
    for is_whole in (False,) if _MASKS_ARE_FREE else either(count >= lanes):
        arguments = source, as_type(1, types.int32), first_lanes(count, lanes), loaded.value
        if is_whole:
            loaded.value = load(pointer, None, lanes)
        else:
            loaded.value = call_llvm("llvm.masked.load", kind, arguments, kind, source.kind)
    return loaded.value


def store(pointer: Any, vector: Value, count: Any = None) -> None:
    target = reinterpret(pointer, types.CPointer(vector.kind))
    if count is None:
        emit().store(vector.code, target.code, align=1)
        return
    for is_whole in (False,) if _MASKS_ARE_FREE else either(count >= vector.lanes):
        if is_whole:
            store(pointer, vector)
        else:
            mask = first_lanes(count, vector.lanes)
            arguments = vector, target, as_type(1, types.int32), mask
            call_llvm("llvm.masked.store", None, arguments, vector.kind, target.kind)


def load_every(pointer: Value, stride: Any, count: Any = None) -> Value:
    """Every `stride`-th element. A stride known at compile time to be 0, 1 or 2 is fast."""
    if stride == 0:
        return as_type(pointer[0], VectorType(pointer.kind.dtype, LANES))
    if stride == 1:
        return load(pointer, count)
    if stride == 2 and count is None:
        low, high = load(pointer), load(pointer + (LANES - 1))
        return shuffle(low, high, [2 * i + (2 * i >= LANES) for i in range(LANES)])
    if stride == 2:
        low, high = (load(pointer + at, 2 * count - 1 - at) for at in (0, LANES))
        return shuffle(low, high, range(0, 2 * LANES, 2))
    loaded = Cell(as_type(0, VectorType(pointer.kind.dtype, LANES)))
    for lane in loop(0, LANES if count is None else operate("minimum", LANES, count)):
        code = emit().insert_element(loaded.value.code, pointer[lane * stride].code, lane.code)
        loaded.value = Value(code, loaded.value.kind)
    return loaded.value


def sweep(total: Scalar, lanes: int = LANES) -> Iterator[tuple[Value, Value | None]]:
    """A loop over whole vectors and then the tail, as (start, count or None)."""
    length = as_type(total, types.int64)
    end = length & -lanes
    for start in loop(0, end, lanes):
        yield start, None
    with when(end < length):
        yield end, length - end


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    distance = vector.lanes // 2
    while distance:
        vector = combine(
            vector, shuffle(vector, vector, [i ^ distance for i in range(vector.lanes)])
        )
        distance //= 2
    return vector


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Transposes a square of vectors, by interleaving its halves log2(side) times."""
    side, half = len(rows), len(rows) // 2
    for _ in range(side.bit_length() - 1):
        rows = [
            shuffle(rows[i], rows[i + half], [first + j // 2 + side * (j % 2) for j in range(side)])
            for i in range(half)
            for first in (0, half)
        ]
    return rows


def prefetch(pointer: Any, level: int = 1) -> None:
    """Prefetches a line into the cache of that level. An invalid address does no harm."""
    read, keep, data = (as_type(value, types.int32) for value in (0, 4 - level, 1))
    call_llvm("llvm.prefetch", None, [as_bytes(pointer), read, keep, data], pointer.kind)


@intrinsic
def copy_run(target: Value, source: Value, length: Value) -> None:
    lanes = LANES * 32 // target.kind.dtype.bitwidth
    for at, count in sweep(length, lanes):
        store(target + at, load(source + at, count, lanes), count)


def stream(pointer: Value, vector: Value, count: Any, past_cache: Any) -> None:
    """Like `store`, but if `past_cache` is set, an aligned vector gets a non-temporal store."""
    nbytes = min(vector.lanes * vector.element.bitwidth // 8, 64)
    if count is not None:
        store(pointer, vector, count)
        return
    misaligned = address(pointer) & (nbytes - 1)
    for goes_past in either(misaligned < past_cache):
        if goes_past:
            target = reinterpret(pointer, types.CPointer(vector.kind))
            hint = emit().module.add_metadata([ir.IntType(32)(1)])
            emit().store(vector.code, target.code, align=nbytes).set_metadata("nontemporal", hint)
        else:
            store(pointer, vector)
