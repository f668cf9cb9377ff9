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
from edgepool.scheduler.broker.link import PATIENCE_SECONDS, Link
from edgepool.scheduler.client.download import LOOK_SECONDS, Download, mark_new
from edgepool.scheduler.client.reports import why_it_waits
from edgepool.scheduler.errors import JobFailed, JobGone, JobTimeout
from edgepool.scheduler.ledger.jobs import FORM_BLOB
from edgepool.scheduler.ledger.status import Status, read_fleet

log = logging.getLogger("edgepool")


def submitted_form(link: Link, job: str) -> tuple[ResultForm, list[str | int] | None, Array | None]:
    """The form of the job's results, the ids unless rows go by number, and any kept columns."""
    download = Download(link, job, None, PATIENCE_SECONDS, consumes=False)
    _collectable(download)
    form, ids, *kept = wire.unpack_pieces(download.blob(FORM_BLOB))
    if ids is not None:
        ids = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in ids]
    return form, ids, kept[0] if kept else None


def submitted_batches(
    link: Link, job: str, count: int, trace: str | None, timeout: float | None
) -> Iterator[Batch]:
    """Each of `count` rows once, as they finish. The results stay in the pool."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    seen = np.zeros(count, bool)
    with tracing(trace) as file:
        download = Download(link, job, file, PATIENCE_SECONDS, consumes=False)
        try:
            yield from (batch for batch in _to_end(download, deadline) if mark_new(seen, batch))
        except JobGone:
            _collectable(download)  # If the job has stopped, this raises its reason.
            raise
    if missing := count - np.count_nonzero(seen):
        _collectable(download)  # Another client may have deleted the results meanwhile.
        raise JobFailed(
            f"Redis lost {missing:,} of the rows of the job {job}. "
            "Check that it evicts nothing, and submit the job again."
        )


def _to_end(download: Download, deadline: float) -> Iterator[Batch]:
    said, done = None, 0
    while (status := _collectable(download)).state != "done":
        if time.monotonic() > deadline:
            raise JobTimeout(f"The job {status.job} has {status.done} of {status.count} rows done.")
        if status.done == done:
            waiting = why_it_waits(status, download.patiently(read_fleet, download.link))
            if waiting and waiting != said:
                log.warning("The job is waiting. %s.", waiting)
            said = waiting
        done = status.done
        yield from download.batches(LOOK_SECONDS)
    yield from download.batches(wait=0)
    download.finish()


def _collectable(download: Download) -> Status:
    status, job = download.status(), download.job
    if status.error:
        raise JobFailed(f"The job {job} has no results. {status.error}")
    if status.collected:
        raise JobGone(f"The results of the job {job} were collected, and are gone.")
    if not status.submitted:
        raise JobGone(f"The job {job} is a `run`, or is still being submitted.")
    return status
