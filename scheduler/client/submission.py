"""Hands a whole job to a pool, which finishes it with no client."""

import contextlib
import functools
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops import wire
from edgepool.ops.errors import Refused
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.client.admission import JobPlan, admitted_plan, open_job
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.uplink import Uplink
from edgepool.scheduler.client.upload import Upload
from edgepool.scheduler.errors import POOL_FAULTS, JobFailed, JobGone, PoolFull
from edgepool.scheduler.ledger import jobs, trips
from edgepool.scheduler.ledger.status import read_status
from edgepool.scheduler.ledger.store import wait_until_stored
from edgepool.scheduler.ledger.trips import PoolState
from edgepool.scheduler.units import megabytes

KEEP_SECONDS = 7 * 24 * 3600
"""How long the results of a submitted job wait to be collected."""

_USABLE_SHARE = 0.8
_ID_OVERHEAD = 4
_SIGN_OF_LIFE_SECONDS = 5
_LOST = "The pool lost the job while it was on the way. Submit it again."
_STREAM_INSTEAD = "Use `edgepool run` (`Pool.run` in Python), which streams the rows."


def submit(
    link: Link, request: JobRequest, ids: Iterable[str | int] | None, kept: memoryview | None = None
) -> str:
    """Returns the job's id once the job is on the broker's disk. If it raises, nothing is kept.

    `ids` and the `kept` columns wait there for whoever collects the job. No worker reads them.
    """
    request, plan, pool = admitted_plan(link, request)
    job = secrets.token_hex(6)
    names = None if ids is None else list(ids)
    weights = sum(need.weights for need in plan.needs.stages)
    needed = weights + _form_bytes(names, kept) + request.source.count * plan.sizing.resting_bytes
    check_room = functools.partial(_check_room, needed, pool.free_bytes)
    try:
        open_job(link, job, request, plan, pool, check_room=check_room)
        _send(link, job, request, plan, pool, names, kept)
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


def _check_room(needed: int, free_bytes: float, promised: int) -> None:
    """Refuses a job unless its rows and results fit beside those that other jobs will yet make."""
    if needed > (free := max(_USABLE_SHARE * free_bytes - promised, 0)):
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
    pool: PoolState,
    ids: Sequence[str | int] | None,
    kept: memoryview | None,
) -> None:
    form = replace(request.pipeline.form, count=request.source.count)
    names = None if ids is None else list(map(_packable, ids))
    cells = [] if kept is None else [np.frombuffer(kept, np.uint8)]
    pieces = wire.pack_pieces([form, names, *cells])
    with Background() as background:
        uplink = Uplink(link, background)
        upload = Upload(uplink, job, request.source, plan, None)
        upload.slots = plan.slot_count(pool.fleet.open)
        uplink.send(lambda _: trips.attach(link, job, pieces, ids))
        sending = background.start(lambda: upload.send(KEEP_SECONDS))
        try:
            while not background.wait_for(sending.done, _SIGN_OF_LIFE_SECONDS):
                trips.keep_alive(link, job)
            sending.result()
        except JobGone:
            with contextlib.suppress(JobGone):
                if reason := read_status(link, job).error:
                    raise JobFailed(f"The job {job} stopped. {reason}") from None
            raise JobGone(_LOST) from None
