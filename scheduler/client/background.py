"""The threads on which a client waits for its pool."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Self, TypeVar

from edgepool.scheduler.broker.link import patiently
from edgepool.scheduler.errors import Unreachable

T = TypeVar("T")
_CLOSING_SECONDS = 30


class Background:
    """Runs each action on a thread of its own, which never holds up the end of the process.

    Once the `with` block has ended, whatever waits here or is about to retry is cancelled.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_closed = False
        self._uninterrupted = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self.notify()
        if self._uninterrupted.acquire(timeout=_CLOSING_SECONDS):
            self._uninterrupted.release()

    def start(self, action: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(action())
            except BaseException as error:
                future.set_exception(error)
            self.notify()

        threading.Thread(target=run, name="edgepool client", daemon=True).start()
        return future

    def before_the_end(self, action: Callable[[], T]) -> T:
        """The `with` block waits for this action, as it must for a read of a shared source."""
        with self._uninterrupted:
            self._check()
            return action()

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """The condition is tested whenever an action ends, and at each `notify`."""
        with self._changed:
            is_met = self._changed.wait_for(lambda: self._is_closed or condition(), seconds)
        self._check()
        return bool(is_met)

    def patiently(self, action: Callable[[], T], seconds: float, warns: bool = False) -> T:
        """Repeats the action while Redis is away, for up to so many seconds."""

        def unless_closed() -> T:
            self._check()
            return action()

        return patiently(unless_closed, seconds, Unreachable, warns) if seconds else unless_closed()

    def _check(self) -> None:
        if self._is_closed:
            raise CancelledError
