"""The threads that share a backend's calls."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.neon.jit.arguments import Dispatch, Dispatches
from edgepool.ops.neon.jit.calls import Words
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import SCRATCH, Bytes
from edgepool.ops.neon.threads import CancellableWork, HelperThreads
from edgepool.ops.runtime.host import address_of

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, _POINTER, _INTEGER, _POINTER)


class Schedule:
    """Kernel calls in order, laid out for the threads. Their arguments must outlive every run."""

    def __init__(self, dispatches: Sequence[Dispatch], threads: int) -> None:
        self.words = Words([Dispatches(list(dispatches), len(dispatches), threads, Bytes(SCRATCH))])
        self.length = len(dispatches)
        self.most_parts = max((dispatch.parts for dispatch in dispatches), default=0)


class Team:
    """The calling thread and its helpers. The whole of a run is native code, without the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = HelperThreads(threads - 1)
        self._kernel = _KERNEL(kernel("team.run").address)

    def run(self, schedule: Schedule, scratch: int) -> None:
        """Returns when all parts are done. A helper that wakes later finds nothing to take."""
        schedule.words.attach([scratch])
        counters = np.zeros((self.threads + 1) * schedule.length + 1, np.int64)
        own = _arguments(schedule, 0, counters)
        try:
            for thread in range(1, min(self.threads, schedule.most_parts)):
                self._helpers.ask(functools.partial(self._help, schedule, thread, counters))
        finally:  # Wait even on Ctrl-C, or the helpers would go on writing to freed memory.
            self._kernel(*own)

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


def _arguments(schedule: Schedule, thread: int, counters: Array) -> tuple[int, ...]:
    start = address_of(counters)
    unused = start + counters.nbytes - 8  # For Numba's result and exception.
    return unused, unused, schedule.words.address, thread, start
