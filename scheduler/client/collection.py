"""Collects a submitted job, from any process that knows its id."""

import logging
import math
import time
from collections.abc import Iterator

import numpy as np

from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.runtime.trace import tracing
from edgepool.scheduler.broker.link import PATIENCE_SECONDS, Link, patiently
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.client.download import (
    LOOK_SECONDS,
    Download,
    mark_new,
    present,
    row_numbers,
)
from edgepool.scheduler.client.reports import why_it_waits
from edgepool.scheduler.errors import JobFailed, JobGone, JobTimeout
from edgepool.scheduler.ledger import trips
from edgepool.scheduler.ledger.status import Status

log = logging.getLogger("edgepool")


def submitted_form(link: Link, job: str) -> tuple[ResultForm, list[str | int] | None, Array | None]:
    """The form of the job's results, the ids unless rows go by number, and any kept columns."""
    status, pieces = patiently(lambda: trips.read_form(link, job))
    _collectable(status)
    form, ids, *kept = wire.unpack_pieces(present(job, pieces))
    if ids is not None:
        ids = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in ids]
    return form, ids, kept[0] if kept else None


def submitted_batches(
    link: Link, job: str, count: int, trace: str | None, timeout: float | None
) -> Iterator[Batch]:
    """Each of `count` rows once, as they finish. The results stay in the pool."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    seen, missing = np.zeros(count, bool), count
    with tracing(trace) as file, Background() as background:
        download = Download(link, job, file, PATIENCE_SECONDS, background, consumes=False)
        try:
            for batch in _to_end(download, deadline):
                if mark_new(seen, batch):
                    missing -= len(row_numbers(batch))
                    yield batch
                if missing <= 0 and seen.all():
                    break
        except JobGone:
            _collectable(download.status())  # If the job has stopped, this raises its reason.
            raise
        download.await_traces()
    if missing := int(count - np.count_nonzero(seen)):
        _collectable(download.status())  # Another client may have deleted the results meanwhile.
        raise JobFailed(
            f"Redis lost {missing:,} of the rows of the job {job}. "
            "Check that it evicts nothing, and submit the job again."
        )


def _to_end(download: Download, deadline: float) -> Iterator[Batch]:
    said, done = None, 0
    download.look_in(0)
    while True:
        download.wait()
        if look := download.news():
            status = _collectable(look.status)
            if status.state == "done" and look.is_drained:
                return
            if status.state != "done" and time.monotonic() > deadline:
                raise JobTimeout(
                    f"The job {status.job} has {status.done} of {status.count} rows done."
                )
            if status.state != "done" and status.done == done:
                waiting = why_it_waits(status, look.pool.fleet)
                if waiting and waiting != said:
                    log.warning("The job is waiting. %s.", waiting)
                said = waiting
            done = status.done
            download.look_in(LOOK_SECONDS)
        yield from download.arrived()


def _collectable(status: Status) -> Status:
    job = status.job
    if status.error:
        raise JobFailed(f"The job {job} has no results. {status.error}")
    if status.collected:
        raise JobGone(f"The results of the job {job} were collected, and are gone.")
    if not status.submitted:
        raise JobGone(f"The job {job} is a `run`, or is still being submitted.")
    return status
