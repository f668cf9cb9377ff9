"""Hands a whole job to a pool, which finishes it with no client."""

import contextlib
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops import wire
from edgepool.ops.errors import Refused
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.client.admission import JobPlan, admitted_plan, open_job
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import (
    POOL_FAULTS,
    JobFailed,
    JobGone,
    PoolFull,
)
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.status import read_fleet, read_status
from edgepool.scheduler.ledger.store import free_memory, wait_until_stored
from edgepool.scheduler.units import megabytes

KEEP_SECONDS = 7 * 24 * 3600
"""How long the results of a submitted job wait to be collected."""

_USABLE_SHARE = 0.8
_ID_OVERHEAD = 4
_LOST = "The pool lost the job while it was on the way. Submit it again."
_STREAM_INSTEAD = "Use `edgepool run` (`Pool.run` in Python), which streams the rows."


def submit(
    link: Link, request: JobRequest, ids: Iterable[str | int] | None, kept: memoryview | None = None
) -> str:
    """Returns the job's id once the job is on the broker's disk. If it raises, nothing is kept.

    `ids` and the `kept` columns wait there for whoever collects the job. No worker reads them.
    """
    plan = admitted_plan(link, request)
    job = secrets.token_hex(6)
    names = None if ids is None else list(ids)
    weights = sum(need.weights for need in plan.needs.stages)
    _reserve(link, job, request, plan, weights + _form_bytes(names, kept))
    try:
        _send(link, job, request, plan, names, kept)
        wait_until_stored(link)
        if not patiently(lambda: read_status(link, job), 30).submitted:
            raise JobGone(_LOST)
    except BaseException as error:
        with contextlib.suppress(*POOL_FAULTS):  # Then the job expires by itself.
            jobs.forget(link, job)
        if isinstance(error, PoolFull):
            raise PoolFull(f"{error} The job was not taken. {_STREAM_INSTEAD}") from None
        raise
    return job


def _reserve(link: Link, job: str, request: JobRequest, plan: JobPlan, more_bytes: int) -> None:
    """Refuses a job unless its rows and results fit beside those that other jobs will yet make."""
    source, row_bytes = request.source, plan.sizing.resting_bytes
    promised = jobs.reserve(link, job, row_bytes, int(source.row_bytes))
    needed = more_bytes + source.count * row_bytes
    if needed > (free := max(_USABLE_SHARE * free_memory(link) - promised, 0)):
        others = " beside the jobs that it is running" if promised else ""
        raise Refused(
            f"The job is too large to submit: it takes about {megabytes(needed)}, and the pool's "
            f"Redis has room for {megabytes(free)}{others}. {_STREAM_INSTEAD}"
        )


def _form_bytes(ids: Sequence[str | int] | None, kept: memoryview | None) -> int:
    """Ids are stored twice: for collecting, and for naming failed rows."""
    return 2 * sum(len(str(id)) + _ID_OVERHEAD for id in ids or ()) + len(kept or b"")


def _packable(id: str | int) -> bytes | int:
    """A file's name need not be valid Unicode."""
    return id.encode(errors="surrogateescape") if isinstance(id, str) else id


def _send(
    link: Link,
    job: str,
    request: JobRequest,
    plan: JobPlan,
    ids: Sequence[str | int] | None,
    kept: memoryview | None,
) -> None:
    open_job(link, job, request, plan, streamed=False)
    _reserve(link, job, request, plan, _form_bytes(ids, kept))  # Now other clients see it.
    form = replace(request.pipeline.form, count=request.source.count)
    names = None if ids is None else list(map(_packable, ids))
    cells = [] if kept is None else [np.frombuffer(kept, np.uint8)]
    jobs.attach_form(link, job, wire.pack_pieces([form, names, *cells]))
    if ids:
        jobs.attach_ids(link, job, ids)
    upload = Upload(request.source, plan, None)
    upload.slots = plan.slot_count(read_fleet(link).open)
    upload.top_up(link, job)
    if upload.unsent or jobs.seal(link, job, KEEP_SECONDS) != upload.sent:
        with contextlib.suppress(JobGone):
            if reason := read_status(link, job).error:
                raise JobFailed(f"The job {job} stopped. {reason}")
        raise JobGone(_LOST)
