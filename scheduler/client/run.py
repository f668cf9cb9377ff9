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
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.client.download import Download, mark_new
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.round import Round
from edgepool.scheduler.client.uplink import Uplink
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import POOL_FAULTS, Denied, JobFailed, JobGone, Unavailable
from edgepool.scheduler.ledger import jobs, trips
from edgepool.scheduler.ledger.status import Status, read_status
from edgepool.scheduler.ledger.store import JobSpec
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
        self._link = link
        self._done = np.zeros(request.source.count, bool) if skip is None else skip.copy()
        self._patience = _PRIVATE_PATIENCE_SECONDS if is_private else PATIENCE_SECONDS
        self._request, self._plan, self._pool = admitted_plan(
            link, request, can_wait=not is_private
        )
        self._workers: dict[str, dict[str, Any]] = {}
        self._earlier: dict[str, dict[str, Any]] = {}
        self._status: Status | None = None
        """The last that was seen of the latest round, whose tasks are not yet in `_workers`."""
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
            with contextlib.suppress(*POOL_FAULTS, JobGone):  # Then the job expires by itself.
                if self._done.all():
                    self._status = trips.close_job(self._link, self.job)
                else:
                    jobs.cancel(self._link, self.job)
            if self._request.warm:
                self._request.warm.ended(self.job)

    def summary(self) -> dict[str, Any]:
        self._count()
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
            self._earlier = earlier.workers
            yield from self._play(None, trace)
            if not self._done.all():
                self._plan_anew()

    def _rounds(self, trace: TraceFile | None) -> Iterator[Batch]:
        fruitless = 0
        while not self._done.all():
            before = np.count_nonzero(self._done)
            self._count()
            self._wait_for_workers()
            with contextlib.suppress(JobGone):
                yield from self._play(patiently(self._open, _OPENING_SECONDS), trace)
            fruitless = 0 if np.count_nonzero(self._done) > before else fruitless + 1
            if fruitless >= _FRUITLESS_ROUNDS:
                raise JobFailed("The pool keeps losing the job. Check that Redis evicts nothing.")
            if not self._done.all():
                log.warning("The pool no longer has the unfinished rows, so they are sent again.")
                self._plan_anew()

    def _open(self) -> JobSpec:
        resumed = int(np.count_nonzero(self._done))
        return open_job(self._link, self.job, self._request, self._plan, self._pool, resumed)

    def _play(self, spec: JobSpec | None, trace: TraceFile | None) -> Iterator[Batch]:
        """Without the `spec` of a newly opened job, it sends no rows."""
        with Background() as background, contextlib.suppress(JobGone):
            download = Download(self._link, self.job, trace, self._patience, background, True)
            upload = None
            if spec:
                uplink = Uplink(self._link, background, self._patience)
                upload = Upload(
                    uplink, self.job, self._request.source, self._plan, self._done.copy()
                )
                upload.fit_window(self._pool, None)
            round = Round(self._request, upload, download)
            try:
                yield from (batch for batch in round.batches() if mark_new(self._done, batch))
            finally:
                self._status = round.status

    def _count(self) -> None:
        """Adds the latest round's tasks, less those that were done for an earlier client."""
        for name, worker in self._status.workers.items() if self._status else ():
            before = self._earlier.get(name, {}).get("tasks", 0)
            if worker["tasks"] > before:
                add_tasks(self._workers, name, worker["tasks"] - before, worker["backends"])
        self._status, self._earlier = None, {}

    def _wait_for_workers(self) -> None:
        if self._plan.problem:
            log.warning("Waiting for a worker. %s.", self._plan.problem)
        while self._plan.problem:
            time.sleep(0.5)
            self._plan_anew()

    def _plan_anew(self) -> None:
        self._pool = patiently(lambda: trips.read_pool(self._link), self._patience)
        self._plan = plan_job(self._request, self._pool.fleet.open)
