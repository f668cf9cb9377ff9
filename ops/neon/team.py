"""The threads that share a backend's calls."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.arguments import Dispatch, Dispatches
from edgepool.ops.neon.jit.calls import Call, Words
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import SCRATCH, Bytes, Longs
from edgepool.ops.neon.threads import CancellableWork, HelperThreads

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, _POINTER, _INTEGER, _POINTER)


class Schedule:
    """Kernel calls in order, laid out for the threads. Their arguments must outlive every run."""

    def __init__(self, dispatches: Sequence[Dispatch], threads: int) -> None:
        self.words = Words([Dispatches(list(dispatches), len(dispatches), threads, Bytes(SCRATCH))])
        self.length = len(dispatches)
        self.most_parts = max([dispatch.parts for dispatch in dispatches], default=0)
        self.scratch: int | None = None
        self.counters = np.zeros((threads + 1) * self.length + 1, np.int64)
        self.alone = _arguments(self, 0, self.counters)


class Team:
    """The calling thread and its helpers. The whole of a run is native code, without the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = HelperThreads(threads - 1)
        self._code = kernel("team.run")

    @functools.cached_property
    def _kernel(self) -> Callable[..., int]:
        return _KERNEL(self._code.address)

    def run_call(self, call: Call) -> None:
        """Runs a call that needs no scratch memory and no bound buffer."""
        words = Words([call.arguments])
        dispatch = Dispatch(call.code, words.address, call.parts, 0, 0, Longs())
        self.run(Schedule([dispatch], self.threads), 0)

    def run(self, schedule: Schedule, scratch: int) -> None:
        """Returns when all parts are done. A helper that wakes later finds nothing to take."""
        if scratch != schedule.scratch:
            schedule.words.attach([scratch])
            schedule.scratch = scratch
        if self.threads == 1 or schedule.most_parts == 1:
            schedule.counters.fill(0)
            self._kernel(*schedule.alone)
            return
        counters = np.zeros_like(schedule.counters)  # A late helper must not see the next run's.
        run, own = self._kernel, _arguments(schedule, 0, counters)
        try:
            for thread in range(1, min(self.threads, schedule.most_parts)):
                self._helpers.ask(functools.partial(self._help, schedule, thread, counters))
        finally:  # Wait even on Ctrl-C, or the helpers would go on writing to freed memory.
            run(*own)

    def side_by_side(self, works: Sequence[Callable[[], None]]) -> None:
        """Runs the first function here and the others on helpers, cancelling any not yet begun."""
        others = [CancellableWork(work) for work in works[1:]]
        try:
            for other in others:
                self._helpers.ask(other)
            works[0]()
        finally:
            for other in others:
                other.cancel_or_wait()
        for other in others:
            if other.error is not None:
                raise other.error

    def _help(self, schedule: Schedule, thread: int, counters: Array) -> None:
        self._kernel(*_arguments(schedule, thread, counters))


def _arguments(schedule: Schedule, thread: int, counters: Array) -> tuple[object, ...]:
    start = address_of(counters)
    unused = _POINTER(start + counters.nbytes - 8)  # For Numba's result and exception.
    return unused, unused, _POINTER(schedule.words.address), _INTEGER(thread), _POINTER(start)
