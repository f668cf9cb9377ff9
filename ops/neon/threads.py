"""Threads that take work from a queue, in a way that Ctrl-C and fork cannot upset.

The standard pools guard their state with locks written in Python. A KeyboardInterrupt can leave
one of those held, and the next call then hangs. Here every lock and queue is a built-in one.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from edgepool.ops.runtime.cores import fast_cores

Work = Callable[[], object]


class HelperThreads:
    """Threads that start when first needed, and end when this object is collected."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.forget_threads()
        _instances.add(self)

    def forget_threads(self) -> None:
        self._started = 0
        self._waiting: SimpleQueue[Work | None] = SimpleQueue()
        weakref.finalize(self, self._waiting.put, None)

    def ask(self, work: Work) -> None:
        """Queues work. A thread may never take it, so the caller must be able to do it too."""
        with contextlib.suppress(RuntimeError):  # Python is exiting, or may start no more threads.
            while self._started < self._count:
                given = self._waiting, self._count < len(fast_cores())
                threading.Thread(target=_serve, args=given, name="neon", daemon=True).start()
                self._started += 1
        if self._started:
            self._waiting.put(work)


class CancellableWork:
    """Work that can be cancelled, and that keeps its error for the thread which queued it."""

    def __init__(self, work: Work) -> None:
        self._work: Work | None = work
        self._busy = threading.Lock()
        self.error: Exception | None = None

    def __call__(self) -> None:
        with self._busy:
            try:
                if self._work is not None:
                    self._work()
            except Exception as error:
                self.error = error

    def cancel_or_wait(self) -> None:
        """Cancels the work if it has not begun, and otherwise waits for it to end."""
        with self._busy:
            self._work = None


def _serve(waiting: "SimpleQueue[Work | None]", keep_to_fast_cores: bool) -> None:
    if keep_to_fast_cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, fast_cores())
    while (work := waiting.get()) is not None:
        work()
        del work  # An idle thread keeps nothing alive.
    waiting.put(None)  # Tells the next thread to end.


def _after_fork() -> None:
    """A child has none of its parent's threads, and work left for them would pile up."""
    for helpers in _instances:
        helpers.forget_threads()


_instances: weakref.WeakSet[HelperThreads] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
