"""What a slot's child tells its parent, which times its tasks and answers for their failures."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

from edgepool.ops.errors import DeviceError, Error, Unsupported
from edgepool.scheduler.planning.blame import Failure
from edgepool.worker.log import log


class Started(NamedTuple):
    """`at` is on the monotonic clock, and `limit` the seconds after which the task has hung."""

    ticket: str
    at: float
    limit: float


class Ended(NamedTuple):
    ticket: str
    has_passed: bool


class Failed(NamedTuple):
    """The parent answers once it has told the ledger."""

    ticket: str
    failure: Failure


class Reporter:
    """For any thread of the child."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent
        self._sending, self._asking = threading.Lock(), threading.Lock()

    def still_alive(self) -> None:
        self._send(None)

    @contextlib.contextmanager
    def computing(self, ticket: str, limit: float) -> Iterator[None]:
        self._send(Started(ticket, time.monotonic(), limit))
        has_passed = False
        try:
            yield
            has_passed = True
        finally:
            self._send(Ended(ticket, has_passed))

    def failed(self, ticket: str, error: Exception) -> None:
        with self._asking:
            self._send(Failed(ticket, _failure(error)))
            self._parent.recv()

    def vital(self, loop: Callable[[], object]) -> Callable[[], None]:
        """For a thread without which the process is of no use, and had better be replaced."""

        def run() -> None:
            try:
                loop()
            except Exception as error:
                log.warning("its process ends after %r", error)
            os._exit(1)

        return run

    def _send(self, report: Started | Ended | Failed | None) -> None:
        with self._sending:
            self._parent.send(report)


def _failure(error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure("memory", f"it ran out of memory: {error!r}")
    if isinstance(error, DeviceError | Unsupported):
        return Failure("device" if isinstance(error, DeviceError) else "unsupported", str(error))
    return Failure("raised", str(error) if isinstance(error, Error) else f"it raised {error!r}")
