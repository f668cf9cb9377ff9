"""One round of a run: rows go in under a budget, and results come out."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from edgepool.jobs.admission import plan_job
from edgepool.jobs.feed import Feed
from edgepool.jobs.work import Work
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.trace import TraceFile
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import JobFailed, JobGone, PoolFull
from edgepool.scheduler.ledger.calls import Status, read_fleet, read_status
from edgepool.scheduler.ledger.store import (
    Result,
    blob_pieces,
    free_memory,
    next_results,
    unpack_batch,
)
from edgepool.scheduler.planning.routing import unmet

T = TypeVar("T")
log = logging.getLogger("edgepool")
_LOOK_SECONDS = 0.5
_EAGER_LOOK_SECONDS = 0.02
_FULL_SECONDS = 30
_TRACE_SECONDS = 2


class Round:
    """With no `feed`, it only collects what the pool already has."""

    def __init__(
        self,
        link: Link,
        job: str,
        work: Work,
        feed: Feed | None,
        trace: TraceFile | None,
        patience: float,
    ) -> None:
        self.status: Status | None = None
        self._link, self._job, self._work = link, job, work
        self._feed, self._trace, self._patience = feed, trace, patience
        self._is_sealed = feed is None
        self._look_at = 0.0
        self._moved_at = time.monotonic()
        self._problem: str | None = None

    def batches(self) -> Iterator[Batch]:
        """Ends when the pool has nothing more of the job, or the job should be planned anew."""
        while not self._has_all():
            is_spent = False
            if time.monotonic() >= self._look_at:
                status = self._patiently(self._look)
                if self._needs_new_plan(status):
                    return
                is_spent = not status.unfinished and (not self._feed or self._feed.in_pool > 0)
            if not is_spent:
                self._patiently(self._send)
            results = self._results(wait=0 if is_spent else _LOOK_SECONDS)
            if is_spent and not results:
                return
            for result in results:
                yield from self._take(result)
        self._finish()

    def _has_all(self) -> bool:
        return bool(self._feed and self._is_sealed and not self._feed.in_pool)

    def _look(self) -> Status:
        self._link.call("acknowledge", self._job)
        self._link.call("reap")
        self.status = status = read_status(self._link, self._job)
        if status.error:
            raise JobFailed(f"The job {self._job} stopped. {status.error}")
        if status.is_full:
            self._check_room(PoolFull(f"The pool at {self._link.address} has no room for results."))
        slots = read_fleet(self._link).open
        problem = unmet(status.needs, slots)
        if problem and problem != self._problem:
            log.warning("Waiting for a worker. %s.", problem)
        self._problem = problem
        if self._feed:
            count = self._feed.plan.slot_count(slots)
            self._feed.observe(count, status.pace, free_memory(self._link))
        is_eager = self._feed and not self._feed.is_timed
        self._look_at = time.monotonic() + (_EAGER_LOOK_SECONDS if is_eager else _LOOK_SECONDS)
        return status

    def _needs_new_plan(self, status: Status) -> bool:
        """The workers that are left may be able to run the model if it is cut in other places."""
        if not self._problem:
            return False
        slots = self._patiently(lambda: read_fleet(self._link)).open
        slots = [slot for slot in slots if slot.id not in status.needs.barred]
        return bool(unmet(status.needs, slots)) and not plan_job(self._work, slots).problem

    def _send(self) -> None:
        if self._feed is None or self._is_sealed:
            return
        try:
            self._feed.top_up(self._link, self._job)
        except PoolFull as error:  # Collecting results makes room.
            if not self._feed.in_pool:
                self._check_room(error)
        if not self._feed.unsent:
            self._link.call("seal", self._job)
            self._is_sealed = True

    def _check_room(self, error: PoolFull) -> None:
        if time.monotonic() - self._moved_at > _FULL_SECONDS:
            raise JobFailed(f"{error} Once it has room, the same command resumes the job.")

    def _results(self, wait: float) -> list[Result]:
        return self._patiently(lambda: next_results(self._link, self._job, b"0", wait))

    def _take(self, result: Result) -> Iterator[Batch]:
        if blob := result.blob:
            if not (pieces := self._patiently(lambda: blob_pieces(self._link, self._job, blob))):
                self._patiently(self._look)
                raise JobGone(f"The pool lost a result of the job {self._job}.")
            batch = unpack_batch(pieces)
            yield batch
            self._moved_at = time.monotonic()
            if self._feed:
                self._feed.came_back(batch)
        elif self._trace:
            self._trace.write(*result.trace)
        self._patiently(functools.partial(self._link.call, "acknowledge", self._job, result.id))

    def _finish(self) -> None:
        """Reads the last counts, and the traces that follow the last results."""
        deadline = time.monotonic() + _TRACE_SECONDS
        while True:
            self.status = self._patiently(lambda: read_status(self._link, self._job))
            while self._trace and (results := self._results(wait=0)):
                for result in results:
                    list(self._take(result))
            if self.status.traces_due <= 0 or time.monotonic() > deadline:
                return
            time.sleep(0.005)

    def _patiently(self, action: Callable[[], T]) -> T:
        return patiently(action, self._patience)
