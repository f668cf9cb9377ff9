"""Keeps a model's placement and weights between a client's jobs, so small ones are quick."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import POOL_FAULTS
from edgepool.scheduler.ledger import jobs, trips
from edgepool.scheduler.ledger.trips import PoolState

T = TypeVar("T")
_PLACEMENTS = 8
_RECENT_SECONDS = 0.25


class WarmJobs:
    """A series of jobs that share their placement, and their model in the pool.

    The last to end holds the model for a while. The next takes its place, so the pool's list of
    jobs does not grow with the calls.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._placed: LRUCache[Hashable, Any] = LRUCache(_PLACEMENTS)
        self._pool: PoolState | None = None
        self._read_at = 0.0
        self._last: str | None = None
        self.lock = threading.Lock()
        """Held while a model is placed or sent, so that threads do not each do that."""

    def recent_pool(self) -> PoolState:
        """Calls in quick succession share one look at the pool."""
        if (pool := self._pool) is None or time.monotonic() - self._read_at > _RECENT_SECONDS:
            self._pool = pool = trips.read_pool(self._link)
            self._read_at = time.monotonic()
        return pool

    def forget_pool(self) -> None:
        self._pool = None

    def placed(self, key: Hashable, place: Callable[[], T]) -> T:
        with self.lock:
            if key not in self._placed:
                self._placed[key] = place()
            found: T = self._placed[key]
            return found

    def succeed(self, job: str | None = None) -> str | None:
        """Gives the job that has held the model so far, which the caller is to forget."""
        with self.lock:
            before, self._last = self._last, job
        return before

    def ended(self, job: str | None = None) -> None:
        """Lets go of the job that ended before this one."""
        before = self.succeed(job)
        if before not in (None, job):
            with contextlib.suppress(*POOL_FAULTS):  # Then it expires by itself.
                jobs.forget(self._link, before)
