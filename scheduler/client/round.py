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
from edgepool.scheduler.ledger.status import Status
from edgepool.scheduler.ledger.trips import Look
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
        self._moved_at = time.monotonic()
        self._problem: str | None = None
        self._failed = 0

    def batches(self) -> Iterator[Batch]:
        """Ends when the pool has nothing more of the job, or the job should be planned anew."""
        try:
            yield from self._stream(self._upload) if self._upload else self._leftovers()
        except JobGone:
            self._check(self._download.status())  # If the job has stopped, this raises its reason.
            raise

    def _stream(self, upload: Upload) -> Iterator[Batch]:
        download = self._download
        sending = download.background.start(upload.send)

        def has_failed() -> bool:
            return sending.done() and sending.exception() is not None

        def due() -> int:
            return max(upload.batches_out, 1) if upload.in_pool > 0 else 0

        download.look_in(_EAGER_LOOK_SECONDS if upload.unread > 1 else LOOK_SECONDS)
        taken = 0  # The rows that the pool had taken before the latest look began.
        while not upload.is_all_back:
            download.wait(due, has_failed)
            for batch in self._receive():
                yield batch
                upload.came_back(batch)
            if has_failed():
                sending.result()
            if look := download.news():
                if self._is_over(look, is_owed=upload.back < taken):
                    return
                upload.fit_window(look.pool, look.status.pace)
                if upload.uplink.full and upload.in_pool <= 0:
                    self._check_room(upload.uplink.full)
                is_eager = upload.unread and look.status.pace is None
                download.look_in(_EAGER_LOOK_SECONDS if is_eager else LOOK_SECONDS)
                taken = upload.arrived
        download.await_traces()

    def _leftovers(self) -> Iterator[Batch]:
        self._download.look_in(0)
        while True:
            self._download.wait()
            yield from self._receive()
            if look := self._download.news():
                if self._is_over(look, is_owed=True):
                    return
                self._download.look_in(
                    LOOK_SECONDS if look.status.unfinished else _EAGER_LOOK_SECONDS
                )

    def _is_over(self, look: Look, is_owed: bool) -> bool:
        status, slots = look.status, look.pool.fleet.open
        self._check(status)
        problem = unmet(status.needs, slots)
        if problem and problem != self._problem:
            log.warning("Waiting for a worker. %s.", problem)
        self._problem = problem
        if is_owed and look.is_drained and not status.unfinished:
            return True
        # The workers that are left may be able to run the model if it is cut in other places.
        allowed = [slot for slot in slots if slot.id not in status.needs.barred]
        is_stuck = problem and unmet(status.needs, allowed)
        return bool(is_stuck) and not plan_job(self._request, allowed).problem

    def _check(self, status: Status) -> None:
        self.status = status
        if status.error:
            raise JobFailed(f"The job {self._job} stopped. {status.error}")
        if status.is_full:
            self._check_room(PoolFull(f"The pool at {self._link.address} has no room for results."))

    def _receive(self) -> Iterator[Batch]:
        for batch in self._download.arrived():
            self._name_failures(batch)
            yield batch
            self._moved_at = time.monotonic()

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
