"""One round of a run: rows go in under a budget, and results come out."""

import itertools
import logging
import time
from collections.abc import Iterator

from edgepool.ops.rows.batch import Batch
from edgepool.scheduler.client.admission import plan_job
from edgepool.scheduler.client.download import LOOK_SECONDS, Download
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import JobFailed, JobGone, PoolFull
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.status import Status, read_fleet, read_status
from edgepool.scheduler.ledger.store import free_memory
from edgepool.scheduler.planning.routing import unmet

log = logging.getLogger("edgepool")
_EAGER_LOOK_SECONDS = 0.02
_FULL_SECONDS = 30


class Round:
    """With no `upload`, it only collects what the pool already has."""

    def __init__(self, request: JobRequest, upload: Upload | None, download: Download) -> None:
        self.status: Status | None = None
        self._request, self._upload, self._download = request, upload, download
        self._link, self._job, self._patiently = download.link, download.job, download.patiently
        self._is_sealed = upload is None
        self._look_at = 0.0
        self._moved_at = time.monotonic()
        self._problem: str | None = None
        self._failed = 0

    def batches(self) -> Iterator[Batch]:
        """Ends when the pool has nothing more of the job, or the job should be planned anew."""
        upload = self._upload
        if upload and (lone := self._lone_row(upload)) is not None:
            yield lone
            return
        while not self._has_all():
            is_spent = False
            if time.monotonic() >= self._look_at:
                status = self._patiently(self._look)
                if self._needs_new_plan(status):
                    return
                is_spent = not status.unfinished and (not upload or upload.in_pool > 0)
            if not is_spent:
                self._patiently(self._send)
            moved_at = self._moved_at
            yield from self._receive(wait=0 if is_spent else LOOK_SECONDS)
            if is_spent and self._moved_at == moved_at:
                return
        self.status = self._download.finish()

    def _lone_row(self, upload: Upload) -> Batch | None:
        """A warm job of one row needs no window and no look at the pool, if it comes back soon."""
        request = self._request
        if not request.warm or request.source.count > 1 or request.options.trace:
            return None
        upload.window = 1
        self._patiently(self._send)
        request.warm.ended()  # This job holds the model now, and the worker is busy meanwhile.
        return next(self._download.batches(LOOK_SECONDS), None)

    def _has_all(self) -> bool:
        return bool(self._upload and self._is_sealed and not self._upload.in_pool)

    def _look(self) -> Status:
        jobs.acknowledge(self._link, self._job)
        jobs.reap(self._link)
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
        if upload := self._upload:
            upload.fit_window(upload.plan.slot_count(slots), status.pace, free_memory(self._link))
        is_eager = upload and status.pace is None
        self._look_at = time.monotonic() + (_EAGER_LOOK_SECONDS if is_eager else LOOK_SECONDS)
        return status

    def _needs_new_plan(self, status: Status) -> bool:
        """The workers that are left may be able to run the model if it is cut in other places."""
        if not self._problem:
            return False
        slots = self._patiently(read_fleet, self._link).open
        slots = [slot for slot in slots if slot.id not in status.needs.barred]
        return bool(unmet(status.needs, slots)) and not plan_job(self._request, slots).problem

    def _send(self) -> None:
        if self._upload is None or self._is_sealed:
            return
        try:
            self._upload.top_up(self._link, self._job)
        except PoolFull as error:  # Collecting results makes room.
            if not self._upload.in_pool:
                self._check_room(error)
        if not self._upload.unsent:
            jobs.seal(self._link, self._job)
            self._is_sealed = True

    def _receive(self, wait: float) -> Iterator[Batch]:
        try:
            for batch in self._download.batches(wait):
                self._name_failures(batch)
                yield batch
                self._moved_at = time.monotonic()
                if self._upload:
                    self._upload.came_back(batch)
        except JobGone:
            self._patiently(self._look)  # If the job has stopped, this raises its reason.
            raise

    def _name_failures(self, batch: Batch) -> None:
        """Tells the ledger the ids of the failed rows that `status` shows."""
        rows = jobs.first_failed(batch.failures)[: max(jobs.KEPT_FAILURES - self._failed, 0)]
        self._failed += len(rows)
        if rows and (ids := self._request.source.ids()):
            for row, id in enumerate(itertools.islice(ids, rows[-1] + 1)):
                if row in rows:
                    self._patiently(jobs.name_failure, self._link, self._job, row, id)

    def _check_room(self, error: PoolFull) -> None:
        if time.monotonic() - self._moved_at > _FULL_SECONDS:
            raise JobFailed(f"{error} Once it has room, the same command resumes the job.")
