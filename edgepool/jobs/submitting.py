"""Hands a whole job to a pool, which finishes it with no client."""

import contextlib
import secrets
import time

from edgepool.jobs.admission import JobPlan, admitted_plan, open_job
from edgepool.jobs.work import Work
from edgepool.ops import wire
from edgepool.ops.errors import Refused
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import Denied, JobFailed, JobGone, PoolFull, Unavailable
from edgepool.scheduler.ledger.calls import read_fleet, read_status
from edgepool.scheduler.ledger.store import free_memory, is_persistent, pack_batch
from edgepool.scheduler.units import megabytes

KEEP_SECONDS = 7 * 24 * 3600
"""How long the results of a submitted job wait to be collected."""
FORM_BLOB = "form"

_USABLE_SHARE = 0.8
_ID_BYTES = 32
_LOST = "The pool lost the job while it was on the way. Submit it again."
_STREAM_INSTEAD = "Use `edgepool run` (`Pool.run` in Python), which streams the rows."


def submit(link: Link, work: Work) -> str:
    """Returns the job's id. If it raises, the pool keeps nothing of the job."""
    plan = admitted_plan(link, work)
    _check_room(link, work, plan)
    job = secrets.token_hex(6)
    try:
        _send(link, job, work, plan)
        _wait_until_written(link)
        if not read_status(link, job).submitted:
            raise JobGone(_LOST)
    except BaseException as error:
        with contextlib.suppress(Unavailable, Denied):  # Then the job expires by itself.
            link.call("forget", job)
        if isinstance(error, PoolFull):
            raise PoolFull(f"{error} The job was not taken. {_STREAM_INSTEAD}") from None
        raise
    return job


def wait_until_stored(link: Link) -> None:
    """Returns once Redis has synced to its disk all that it was sent, if it keeps a file at all."""
    if not is_persistent(link):
        return
    time.sleep(1.1)  # It starts a sync each second.
    deadline = time.monotonic() + 60
    while True:
        state = patiently(lambda: link.command("INFO", "persistence"), 30)
        if state["aof_last_write_status"] != "ok" or time.monotonic() > deadline:
            raise JobFailed(f"The pool at {link.address} cannot write to its disk. Check it.")
        if not state["aof_pending_bio_fsync"]:
            return
        time.sleep(0.02)


def _wait_until_written(link: Link) -> None:
    """While its disk is busy with a sync, Redis answers first and writes up to 2 s later."""
    first = state = link.command("INFO", "persistence")
    while state.get("aof_buffer_length") and state["aof_current_size"] == first["aof_current_size"]:
        time.sleep(0.01)
        state = link.command("INFO", "persistence")
        if state["aof_last_write_status"] != "ok":
            raise PoolFull(f"The pool at {link.address} cannot write to its disk.")


def _check_room(link: Link, work: Work, plan: JobPlan) -> None:
    weights = sum(need.weights for need in plan.needs.stages)
    needed = weights + work.source.count * (plan.sizing.resting_bytes + _ID_BYTES)
    if needed > (free := _USABLE_SHARE * free_memory(link)):
        raise Refused(
            f"The job is too large to submit: it takes about {megabytes(needed)}, and the pool's "
            f"Redis has room for {megabytes(free)}. {_STREAM_INSTEAD}"
        )


def _packable(name: str | int) -> bytes | int:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="surrogateescape") if isinstance(name, str) else name


def _send(link: Link, job: str, work: Work, plan: JobPlan) -> None:
    open_job(link, job, work, plan, streamed=False)
    ids = work.source.ids()
    names = None if ids is None else [_packable(name) for name in ids]
    link.call("attach", job, FORM_BLOB, upload=wire.pack_pieces([work.form, names]))
    slots, left = plan.slot_count(read_fleet(link).open), work.source.count
    sent = 0

    def size() -> int:
        return plan.sizing.rows(left, slots)

    for batch in work.source.batches(size, None):
        sent += 1
        left -= len(batch) + len(batch.failures)
        if not link.call("add", job, sent, len(batch), upload=pack_batch(batch)):
            break
    if link.call("seal", job, KEEP_SECONDS) != sent:
        reason = link.command("HGET", link.key("job", job), "error")
        if reason:
            raise JobFailed(f"The job {job} stopped. {reason.decode()}")
        raise JobGone(_LOST)
