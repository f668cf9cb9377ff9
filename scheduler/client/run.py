"""Streams a job's rows through a pool, and makes sure that each comes back once.

A run is made of rounds. Each opens the job and sends the rows that are still missing, so whatever
the pool loses, the next round mends.
"""

import contextlib
import hashlib
import logging
import platform
import secrets
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.trace import TraceFile, tracing
from edgepool.scheduler.broker.link import PATIENCE_SECONDS, Link, patiently
from edgepool.scheduler.client.admission import admitted_plan, open_job, plan_job
from edgepool.scheduler.client.download import Download, mark_new
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.round import Round
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import (
    POOL_FAULTS,
    Denied,
    JobFailed,
    JobGone,
    Unavailable,
)
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.status import Status, read_fleet, read_status
from edgepool.scheduler.planning.fleet import add_tasks

log = logging.getLogger("edgepool")
_PRIVATE_PATIENCE_SECONDS = 3
_OPENING_SECONDS = 30
_FRUITLESS_ROUNDS = 8


class PoolRun:
    """Runs with the same `key` have one job id, so one can take over from another."""

    def __init__(
        self,
        link: Link,
        request: JobRequest,
        skip: Array | None,
        key: tuple[str, ...] | None,
        is_private: bool,
    ) -> None:
        self._link, self._request = link, request
        self._done = np.zeros(request.source.count, bool) if skip is None else skip.copy()
        self._patience = _PRIVATE_PATIENCE_SECONDS if is_private else PATIENCE_SECONDS
        self._plan = admitted_plan(link, request, can_wait=not is_private)
        self._workers: dict[str, dict[str, Any]] = {}
        self.job = secrets.token_hex(6)
        self._can_adopt = bool(key) and not is_private
        if key and self._can_adopt:
            identity = ascii((platform.node(), *key))
            self.job = hashlib.sha256(identity.encode()).hexdigest()[:12]

    def batches(self) -> Generator[Batch, None, None]:
        """In any order. A batch leaves the pool when the next is asked for."""
        try:
            with tracing(self._request.options.trace) as trace:
                if self._can_adopt:
                    yield from self._adopted(trace)
                yield from self._rounds(trace)
        except (Unavailable, Denied) as error:
            raise JobFailed(f"{error} The same command then resumes the job.") from None
        finally:
            with contextlib.suppress(*POOL_FAULTS):  # Then the job expires by itself.
                (jobs.mark_collected if self._done.all() else jobs.cancel)(self._link, self.job)
            if self._request.warm:
                self._request.warm.ended(self.job)

    def summary(self) -> dict[str, Any]:
        tasks = sum(worker["tasks"] for worker in self._workers.values())
        return {"job": self.job, "tasks": tasks, "workers": self._workers}

    def _adopted(self, trace: TraceFile | None) -> Iterator[Batch]:
        """What the pool has done, or is doing, for an earlier client of this run that died."""
        try:
            earlier = patiently(lambda: read_status(self._link, self.job), self._patience)
        except JobGone:
            return
        if earlier.state in ("running", "done") and not earlier.collected:
            patiently(lambda: jobs.seal(self._link, self.job), self._patience)
            yield from self._play(None, trace, earlier)

    def _rounds(self, trace: TraceFile | None) -> Iterator[Batch]:
        fruitless = 0
        while not self._done.all():
            before = np.count_nonzero(self._done)
            self._wait_for_workers()
            with contextlib.suppress(JobGone):
                yield from self._play(patiently(self._open, _OPENING_SECONDS), trace)
            fruitless = 0 if np.count_nonzero(self._done) > before else fruitless + 1
            if fruitless >= _FRUITLESS_ROUNDS:
                raise JobFailed("The pool keeps losing the job. Check that Redis evicts nothing.")
            if not self._done.all():
                log.warning("The pool no longer has the unfinished rows, so they are sent again.")
                self._plan_anew()

    def _open(self) -> Upload:
        resumed = int(np.count_nonzero(self._done))
        spec = open_job(self._link, self.job, self._request, self._plan, True, resumed)
        return Upload(self._request.source, self._plan, self._done.copy(), spec.volatile)

    def _play(
        self, upload: Upload | None, trace: TraceFile | None, earlier: Status | None = None
    ) -> Iterator[Batch]:
        download = Download(self._link, self.job, trace, self._patience, consumes=True)
        round = Round(self._request, upload, download)
        try:
            with contextlib.suppress(JobGone):
                yield from (batch for batch in round.batches() if mark_new(self._done, batch))
        finally:
            self._count(round.status, earlier)

    def _count(self, status: Status | None, earlier: Status | None) -> None:
        for name, worker in status.workers.items() if status else ():
            before = earlier.workers.get(name, {}).get("tasks", 0) if earlier else 0
            if worker["tasks"] > before:
                add_tasks(self._workers, name, worker["tasks"] - before, worker["backends"])

    def _wait_for_workers(self) -> None:
        if self._plan.problem:
            log.warning("Waiting for a worker. %s.", self._plan.problem)
        while self._plan.problem:
            time.sleep(0.5)
            self._plan_anew()

    def _plan_anew(self) -> None:
        fleet = patiently(lambda: read_fleet(self._link), self._patience)
        self._plan = plan_job(self._request, fleet.open)
