"""The threads that share a backend's calls."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from edgepool.ops.host import address_of
from edgepool.ops.neon import arguments
from edgepool.ops.neon.calls import Words
from edgepool.ops.neon.library import kernel
from edgepool.ops.neon.machine import fast_cores
from edgepool.ops.neon.memory import SCRATCH, Bytes
from edgepool.ops.tensor import Array

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, _POINTER, _POINTER, _INTEGER, _POINTER)


class Schedule:
    """Jobs in order. Their arguments must outlive every run."""

    def __init__(self, jobs: Sequence[arguments.Job], threads: int) -> None:
        self.words = Words([arguments.Sequence(list(jobs), len(jobs), threads, Bytes(SCRATCH))])
        self.length = len(jobs)
        self.most_parts = max((job.parts for job in jobs), default=0)


class Team:
    """The calling thread and its helpers. The whole of a run is native code, without the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(
            max(threads - 1, 1), "neon", _keep_to_fast_cores, (threads,)
        )
        self._kernel = _KERNEL(kernel("team.run").address)

    def run(self, schedule: Schedule, scratch: int) -> None:
        """Returns when all parts are done. A helper that wakes later finds nothing to take."""
        schedule.words.attach([scratch])
        counters = np.zeros((self.threads + 1) * schedule.length + 1, np.int64)
        for thread in range(1, min(self.threads, schedule.most_parts)):
            with contextlib.suppress(
                RuntimeError
            ):  # Python is exiting, so this thread does it all.
                self._helpers.submit(self._work, schedule, thread, counters)
        self._work(schedule, 0, counters)

    def side_by_side(self, works: Sequence[Callable[[], None]]) -> None:
        """A helper that has not begun when this thread is done is called off."""
        helping = [self._helpers.submit(work) for work in works[1:]]
        try:
            works[0]()
        finally:
            begun = [future for future in helping if not future.cancel()]
            wait(begun)
        for future in begun:
            future.result()

    def _work(self, schedule: Schedule, thread: int, counters: Array) -> None:
        start = address_of(counters)
        unused = start + counters.nbytes - 8  # For Numba's result and exception.
        self._kernel(unused, unused, schedule.words.address, thread, start)


def _keep_to_fast_cores(threads: int) -> None:
    if threads <= len(fast_cores()):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, fast_cores())
