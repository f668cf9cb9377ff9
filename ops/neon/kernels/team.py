"""Runs a sequence of kernel calls, shared among whichever threads have started."""

from collections.abc import Callable

from numba import types

from edgepool.ops.neon.jit.arguments import Dispatch, Dispatches
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.jit.simd import call, intrinsic, jit
from edgepool.ops.neon.jit.value import ISA, Value, as_type, call_llvm, emit
from edgepool.ops.neon.jit.vectors import address
from edgepool.ops.neon.kernels.tiling import ceil_div

_SPINS_BEFORE_YIELDING = 2000
_FE_OVERFLOW = 4 if ISA.is_arm else 8


@intrinsic
def _increment(counter: Value) -> Value:
    one = as_type(1, types.int64).code
    return Value(emit().atomic_rmw("add", counter.code, one, "acq_rel"), types.int64)


@intrinsic
def _read(counter: Value) -> Value:
    return Value(emit().load_atomic(counter.code, "acquire", 8), types.int64)


@intrinsic
def _give_way() -> None:
    call_llvm("sched_yield", types.int32, [])


@jit
def _wait(counter: Longs, value: int) -> None:
    spins = 0
    while _read(counter) < value:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _give_way()


@intrinsic
def _clear_overflow() -> None:
    call_llvm("feclearexcept", types.int32, [as_type(_FE_OVERFLOW, types.int32)])


@intrinsic
def _has_overflowed() -> Value:
    return call_llvm("fetestexcept", types.int32, [as_type(_FE_OVERFLOW, types.int32)])


@jit
def _call_part(dispatch: Dispatch, part: int, scratch: Bytes) -> None:
    """The CPU's sticky flag, which each thread has, shows an overflow even if a clamp hid it."""
    if address(dispatch.overflow):
        _clear_overflow()
    call(dispatch.code, dispatch.arguments, part, scratch)
    if address(dispatch.overflow) and _has_overflowed():
        dispatch.overflow[0] = 1


def run() -> Callable[..., None]:
    """A thread does its own share of each dispatch, whose data may be in its cache, and then steals
    from the others. So a slow or late thread delays only the part that it holds.

    `counters` start at zero. Each dispatch counts its parts done, then those taken of each share.
    """

    def kernel(sequence: Dispatches, thread: int, counters: Longs) -> None:
        threads = sequence.threads
        for index in range(sequence.length):
            dispatch, done = sequence.dispatches[index], counters + index * (threads + 1)
            scratch = sequence.scratch + (dispatch.first + thread * dispatch.stride)
            for turn in range(threads):
                owner = (thread + turn) % threads
                first, taken = ceil_div(dispatch.parts * owner, threads), done + (1 + owner)
                part = first + _increment(taken)
                while part < ceil_div(dispatch.parts * (owner + 1), threads):
                    _call_part(dispatch, part, scratch)
                    _increment(done)
                    part = first + _increment(taken)
            _wait(done, dispatch.parts)

    return kernel
