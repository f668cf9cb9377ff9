"""Loading, storing and rearranging vectors. A `count` below the width touches only that many."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from edgepool.ops.neon.jit.simd import Cell, either, intrinsic, loop, when
from edgepool.ops.neon.jit.value import (
    HALF,
    ISA,
    LANES,
    Scalar,
    Value,
    VectorType,
    as_type,
    call_llvm,
    convert,
    element_type,
    emit,
    lanes_of,
    llvm_type,
    operate,
    reinterpret,
    shuffle,
)

_MASKS_ARE_FREE = ISA.name.startswith("avx512")


def pointer_to(pointer: Any, element: str) -> Value:
    """The same address, for another type. A bool in memory is a byte."""
    return reinterpret(pointer, types.CPointer(element_type(element.replace("bool", "uint8"))))


def typed(element: str) -> Callable[..., Any]:
    """An intrinsic that views bytes as this type."""
    return intrinsic(lambda pointer: pointer_to(pointer, element))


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


def splat(value: Any, element: str = "float32", lanes: int = 0) -> Value:
    return as_type(value, VectorType(element_type(element), lanes or lanes_of(element)))


def lane_numbers(element: str = "int32", lanes: int = LANES) -> Value:
    kind = VectorType(element_type(element), lanes)
    return Value(ir.Constant(llvm_type(kind), list(range(lanes))), kind)


def first_lanes(count: Any, lanes: int = LANES) -> Value:
    """A mask of the first `count` lanes. The count may be negative, or more than the width."""
    return operate("less", lane_numbers(lanes=lanes), count)


def load(pointer: Any, count: Any = None, lanes: int = 0) -> Value:
    """Loads a vector, or only its first `count` lanes with zeros in the others."""
    lanes = lanes or lanes_of(pointer.kind.dtype)
    kind = VectorType(pointer.kind.dtype, lanes)
    source = reinterpret(pointer, types.CPointer(kind))
    if count is None:
        return Value(emit().load(source.code, align=1), kind)
    loaded = Cell(as_type(0, kind))
    for is_whole in (False,) if _MASKS_ARE_FREE else either(count >= lanes):
        if is_whole:
            loaded.value = load(pointer, None, lanes)
        elif _has_masks(kind):
            arguments = source, as_type(1, types.int32), first_lanes(count, lanes), loaded.value
            loaded.value = call_llvm("llvm.masked.load", kind, arguments, kind, source.kind)
        else:
            for at, size in _pieces(count, lanes, from_last=True):
                piece = load(pointer + at, None, size)
                piece = shuffle(piece, piece, [min(i, size - 1) for i in range(lanes)])
                picks = [*range(size), *range(lanes, 2 * lanes - size)]
                loaded.value = shuffle(piece, loaded.value, picks)
    return loaded.value


def store(pointer: Any, vector: Value, count: Any = None) -> None:
    """Floats are rounded if the pointer is to halves."""
    vector = convert(vector, HALF) if pointer.kind.dtype == HALF else vector
    target, lanes = reinterpret(pointer, types.CPointer(vector.kind)), vector.lanes
    if count is None:
        emit().store(vector.code, target.code, align=1)
        return
    for is_whole in (False,) if _MASKS_ARE_FREE else either(count >= lanes):
        if is_whole:
            store(pointer, vector)
        elif _MASKS_ARE_FREE:  # AMD's masked store on AVX2 takes as long as a dozen plain ones.
            arguments = vector, target, as_type(1, types.int32), first_lanes(count, lanes)
            call_llvm("llvm.masked.store", None, arguments, vector.kind, target.kind)
        else:
            rest, start = Cell(vector), reinterpret(pointer, types.CPointer(vector.element))
            for at, size in _pieces(count, lanes):
                store(start + at, shuffle(rest.value, rest.value, range(size)))
                picks = [(i + size) % lanes for i in range(lanes)]
                rest.value = shuffle(rest.value, rest.value, picks)


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, pieces: list[str]) -> None:
        super().descr(pieces)
        pieces[-1] = pieces[-1].replace("load ", "load volatile ", 1)


def reload(pointer: Any, lanes: int = 0) -> Value:
    """Loads a vector that a sum starts from, where LLVM would copy it from another register.

    On Arm such a copy takes a vector pipe from the multiplications, and a load does not. The cores
    that came before float16 gain nothing.
    """
    vector = load(pointer, None, lanes)
    if ISA.is_arm and ISA.has_float16:
        vector.code.__class__ = _VolatileLoad
    return vector


def _has_masks(kind: VectorType) -> bool:
    """Where the CPU has none, LLVM would test and move each lane alone."""
    return _MASKS_ARE_FREE or (not ISA.is_arm and kind.element.bitwidth >= 32)


def _pieces(count: Any, lanes: int, from_last: bool = False) -> Iterator[tuple[Value, int]]:
    """Cuts a tail into powers of two, as (start, size). Each runs only if the tail has it."""
    count = operate("maximum", 0, as_type(count, types.int64))
    sizes = [2**bit for bit in range((lanes - 1).bit_length())]
    for size in sizes if from_last else reversed(sizes):
        with when(count & size):
            yield count & (-2 * size), size


def load_every(pointer: Value, stride: Any, count: Any = None) -> Value:
    """Every `stride`-th element. A stride known at compile time to be 0, 1 or 2 is fast."""
    kind = VectorType(pointer.kind.dtype, lanes := lanes_of(pointer.kind.dtype))
    if stride == 0:
        return as_type(pointer[0], kind)
    if stride == 1:
        return load(pointer, count)
    if stride == 2 and count is None:
        low, high = load(pointer), load(pointer + (lanes - 1))
        return shuffle(low, high, [2 * i + (2 * i >= lanes) for i in range(lanes)])
    if stride == 2:
        low, high = (load(pointer + at, 2 * count - 1 - at) for at in (0, lanes))
        return shuffle(low, high, range(0, 2 * lanes, 2))
    loaded = Cell(as_type(0, kind))
    for lane in loop(0, lanes if count is None else operate("minimum", lanes, count)):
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
    """Copies by the widest vector that fits. The last one overlaps, as masked stores are slow."""

    def copy(lanes: int) -> None:
        for fits in either(length >= lanes):
            if fits:
                for at in loop(0, length - lanes, lanes):
                    store(target + at, load(source + at, lanes=lanes))
                store(target + (length - lanes), load(source + (length - lanes), lanes=lanes))
            elif lanes > 1:
                copy(lanes // 2)

    copy(LANES * 32 // target.kind.dtype.bitwidth)


def stream(pointer: Value, vector: Value, count: Any, past_cache: Any) -> None:
    """Like `store`, but if `past_cache` is set, an aligned vector gets a non-temporal store."""
    nbytes = min(vector.lanes * vector.element.bitwidth // 8, 64)
    if count is not None or pointer.kind.dtype == HALF:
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
