"""What a slot's child tells its parent, which times its tasks and answers for their failures."""

import contextlib
import ctypes
import math
import mmap
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from edgepool.ops.errors import DeviceError, Error, Unsupported
from edgepool.scheduler.planning.blame import Failure

MOST_AT_ONCE = 5
"""How many tasks a slot may compute at once."""
_TICKET_BYTES = 64


class _Computing(ctypes.Structure):
    """`due` is when the task has hung, on the monotonic clock, or 0 if the entry is free."""

    _fields_ = (
        ("due", ctypes.c_double),
        ("limit", ctypes.c_double),
        ("ticket", ctypes.c_char * _TICKET_BYTES),
    )


class Progress(ctypes.Structure):
    """It is in memory that parent and child share, so a task that passes wakes no other process.

    The child alone writes it. `passed` counts tasks, and `heard_at` is its last sign of life.
    """

    _fields_ = (
        ("heard_at", ctypes.c_double),
        ("passed", ctypes.c_uint64),
        ("entries", _Computing * MOST_AT_ONCE),
    )

    @classmethod
    def shared(cls) -> "Progress":
        progress = cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))
        progress.heard_at = time.monotonic()
        return progress

    def computing(self, due_before: float = math.inf) -> dict[str, float]:
        """The tasks' tickets, each with the seconds that it was allowed."""
        tasks = (entry for entry in self.entries if 0 < entry.due < due_before)
        return {task.ticket.decode(errors="replace"): task.limit for task in tasks}


class Reporter:
    """For any thread of the child."""

    def __init__(self, progress: Progress, parent: Connection) -> None:
        self._progress, self._parent = progress, parent
        self._writing, self._asking = threading.Lock(), threading.Lock()

    def still_alive(self) -> None:
        self._progress.heard_at = time.monotonic()

    @contextlib.contextmanager
    def computing(self, ticket: str, limit: float) -> Iterator[None]:
        """The task has hung after `limit` seconds."""
        with self._writing:
            entry = next(entry for entry in self._progress.entries if not entry.due)
            entry.ticket, entry.limit = ticket.encode(errors="replace")[:_TICKET_BYTES], limit
            entry.due = time.monotonic() + limit
        try:
            yield
            with self._writing:
                self._progress.passed += 1
        finally:
            self.still_alive()
            entry.due = 0

    def failed(self, ticket: str, error: Exception) -> None:
        """The parent answers once it has told the ledger."""
        with self._asking:
            self._parent.send((ticket, _failure(error)))
            self._parent.recv()


def _failure(error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure("memory", f"it ran out of memory: {error!r}")
    if isinstance(error, DeviceError | Unsupported):
        return Failure("device" if isinstance(error, DeviceError) else "unsupported", str(error))
    return Failure("raised", str(error) if isinstance(error, Error) else f"it raised {error!r}")
