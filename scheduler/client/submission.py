"""Hands a whole job to a pool, which finishes it with no client."""

import contextlib
import secrets
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from edgepool.ops import wire
from edgepool.ops.errors import Refused
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.client.admission import JobPlan, admitted_plan, open_job
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import Denied, JobFailed, JobGone, PoolFull, RedisFault, Unavailable
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.status import read_fleet, read_status
from edgepool.scheduler.ledger.store import free_memory, wait_until_stored
from edgepool.scheduler.units import megabytes

KEEP_SECONDS = 7 * 24 * 3600
"""How long the results of a submitted job wait to be collected."""

_USABLE_SHARE = 0.8
_ID_BYTES = 32
_LOST = "The pool lost the job while it was on the way. Submit it again."
_STREAM_INSTEAD = "Use `edgepool run` (`Pool.run` in Python), which streams the rows."


def submit(
    link: Link, request: JobRequest, ids: Iterable[str | int] | None, kept: memoryview | None = None
) -> str:
    """Returns the job's id once the job is on the broker's disk. If it raises, nothing is kept.

    `ids` and the `kept` columns wait there for whoever collects the job. No worker reads them.
    """
    plan = admitted_plan(link, request)
    _check_room(link, request.source.count, plan, len(kept or b""))
    job = secrets.token_hex(6)
    try:
        _send(link, job, request, plan, ids, kept)
        wait_until_stored(link)
        if not patiently(lambda: read_status(link, job), 30).submitted:
            raise JobGone(_LOST)
    except BaseException as error:
        with contextlib.suppress(
            Unavailable, Denied, RedisFault
        ):  # Then the job expires by itself.
            jobs.forget(link, job)
        if isinstance(error, PoolFull):
            raise PoolFull(f"{error} The job was not taken. {_STREAM_INSTEAD}") from None
        raise
    return job


def _check_room(link: Link, rows: int, plan: JobPlan, kept_bytes: int) -> None:
    weights = sum(need.weights for need in plan.needs.stages)
    needed = weights + kept_bytes + rows * (plan.sizing.resting_bytes + _ID_BYTES)
    if needed > (free := _USABLE_SHARE * free_memory(link)):
        raise Refused(
            f"The job is too large to submit: it takes about {megabytes(needed)}, and the pool's "
            f"Redis has room for {megabytes(free)}. {_STREAM_INSTEAD}"
        )


def _packable(id: str | int) -> bytes | int:
    """A file's name need not be valid Unicode."""
    return id.encode(errors="surrogateescape") if isinstance(id, str) else id


def _send(
    link: Link,
    job: str,
    request: JobRequest,
    plan: JobPlan,
    ids: Iterable[str | int] | None,
    kept: memoryview | None,
) -> None:
    open_job(link, job, request, plan, streamed=False)
    form = replace(request.pipeline.form, count=request.source.count)
    names = None if ids is None else list(map(_packable, ids))
    cells = [] if kept is None else [np.frombuffer(kept, np.uint8)]
    jobs.attach_form(link, job, wire.pack_pieces([form, names, *cells]))
    upload = Upload(request.source, plan, None)
    upload.slots = plan.slot_count(read_fleet(link).open)
    upload.top_up(link, job)
    if upload.unsent or jobs.seal(link, job, KEEP_SECONDS) != upload.sent:
        with contextlib.suppress(JobGone):
            if reason := read_status(link, job).error:
                raise JobFailed(f"The job {job} stopped. {reason}")
        raise JobGone(_LOST)
