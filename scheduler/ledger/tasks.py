"""A task in a slot's hands: it is claimed, and then committed, given back or replaced.

A ticket is the id of the Celery message that brought the task.
"""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

import msgpack

from edgepool.ops import wire
from edgepool.ops.immutable import immutable
from edgepool.ops.runtime.trace import Span
from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.queues import ringing
from edgepool.scheduler.ledger.script import Trip, apply, call, key, read, storable
from edgepool.scheduler.planning.blame import Task
from edgepool.scheduler.planning.fleet import Needs, Slot
from edgepool.scheduler.planning.turns import Message


@immutable
class Claim:
    """A task that a slot holds.

    `room` is the bytes that the job has set aside in Redis for each row. It `has_followers` if
    more tasks wait to be sent to its queue. It `may_leave_stragglers` if its job has all its rows,
    and other tasks. `pieces` is its batch and `spec` the job's packed `JobSpec`, as far as those
    came with the claim.
    """

    slot: Slot
    ticket: str
    job: str
    task: Task
    opened: bytes
    stages: int
    room: int
    may_leave_stragglers: bool
    has_followers: bool
    pieces: list[bytes]
    spec: bytes | None


@immutable
class Outcome:
    """What the ledger counts of a task's result.

    `seconds` is how long it took of the slot's time, or None if that says nothing of later tasks.
    """

    rows: int
    failures: Mapping[int, str]
    backends: str
    computing: float
    seconds: float | None
    traced: bool


def claim(
    link: Link,
    slot: Slot,
    ticket: str,
    message: Message,
    lead: float,
    pace: float,
    with_spec: bool = False,
) -> Claim | None:
    """None if nobody wants the task, or another message has brought it to a slot.

    A task's batch has the task's own id unless it was given back, so that can be asked for at once.
    """
    trip, own = Trip(link), key(link, "job", message.job)
    trip.call("claim", slot.id, ticket, *message, lead, pace)
    read(
        trip,
        ("HMGET", own, "opened", "stages", "room", "sealed", *["spec"] * with_spec),
        ("EXISTS", key(link, "queue", message.queue, "line")),
        ("HLEN", f"{own}:tasks"),
    )
    trip.command("LRANGE", f"{own}:blob:{message.batch}", 0, -1)
    record, (_, (opened, stages, room, sealed, *spec), waiting, unfinished), batch = trip.send()
    if not record:
        return None
    task, has_others = _task(record), bool(sealed) and unfinished > 1
    facts = opened, int(stages or 0), int(room or 0), has_others, bool(waiting)
    pieces = batch if task.blob == message.batch else []
    return Claim(slot, ticket, message.job, task, *facts, pieces, spec[0] if spec else None)


def _task(record: bytes) -> Task:
    found = msgpack.unpackb(record, unicode_errors="replace", use_list=False)
    return Task(**{name: found[name] for name in Task.__dataclass_fields__ if name in found})


def read_batch(link: Link, claim: Claim) -> list[bytes]:
    blob = key(link, "job", claim.job, "blob", claim.task.blob)
    if not (pieces := link.command("LRANGE", blob, 0, -1)):
        raise JobGone("a batch is missing, as if Redis had evicted it")
    return list(pieces)


def read_spec(link: Link, job: str) -> bytes:
    if not (spec := link.command("HGET", key(link, "job", job), "spec")):
        raise JobGone("the job's description is missing")
    return bytes(spec)


def commit(
    link: Link,
    claim: Claim,
    outcome: Outcome,
    pieces: Sequence[wire.Piece],
    volatile: bool,
    is_idle: bool = False,
    urgent: bool = False,
) -> bool:
    """Whether the result counts. A slot that `is_idle` now is woken to look for stragglers."""
    goes_on = outcome.rows > 0 and claim.task.stage + 1 < claim.stages
    counts = _counts(link, claim, outcome) + ([] if goes_on else _finishing(link, claim, outcome))
    if is_idle and claim.may_leave_stragglers and not claim.has_followers:
        counts += ringing(link, claim.slot.id)
    words = claim.slot.id, claim.ticket, outcome.rows * goes_on, counts, outcome.computing
    if not call(link, "commit", *words, upload=pieces, volatile=volatile, urgent=urgent):
        return False
    for suspect in () if claim.task.verdict else claim.task.suspects:
        own = key(link, "slot", suspect)
        apply(link, ("HINCRBY", own, "doubts", 1), only_if=[(1, ("EXISTS", own))])
    return True


def _counts(link: Link, claim: Claim, outcome: Outcome) -> list[Command]:
    job, slot, task = key(link, "job", claim.job), claim.slot, claim.task
    commands: list[Command] = [
        ("HINCRBY", f"{job}:tally", f"{slot.worker} {outcome.backends}", 1),
        ("HINCRBY", key(link, "slot", slot.id), "tasks", 1),
        ("HDEL", job, "full"),
    ]
    if outcome.backends:
        commands.append(("HSET", job, f"passed {task.stage}", 1))
    if outcome.seconds is not None:
        commands.append(("HSET", job, "cost", outcome.seconds * claim.stages))
        commands.append(("HINCRBYFLOAT", job, "busy", outcome.seconds))
        commands.append(("HINCRBY", job, "timed", task.count))
    if outcome.traced:  # A task's trace follows its commit, since it times that too.
        commands.append(("HINCRBY", job, "traces", 1))
    return commands


def _finishing(link: Link, claim: Claim, outcome: Outcome) -> list[Command]:
    job, failures = key(link, "job", claim.job), outcome.failures
    commands: list[Command] = [
        ("HINCRBY", job, "done", outcome.rows + len(failures)),
        ("HINCRBY", key(link, "pool"), "rows", outcome.rows + len(failures)),
    ]
    if rows := list(map(int, jobs.first_failed(failures))):
        ids = {row: {"id": id} for row, id in jobs.attached_ids(link, claim.job, rows).items()}
        first = ({"row": x, "reason": storable(failures[x]), **ids.get(x, {})} for x in rows)
        commands.append(("HINCRBY", job, "failed", len(failures)))
        commands.append(("RPUSH", f"{job}:failures", *map(json.dumps, first)))
        commands.append(("LTRIM", f"{job}:failures", 0, jobs.KEPT_FAILURES - 1))
    return commands


def add_trace(link: Link, job: str, worker: str, lane: str, spans: Sequence[Span]) -> None:
    """Moves the spans from `time.perf_counter` to the ledger's clock, which all workers share."""
    own, offset = key(link, "job", job), float(read(link)[0]) - time.perf_counter()
    moved = [(category, name, start + offset, *rest) for category, name, start, *rest in spans]
    adding = "XADD", f"{own}:results", "*", "trace", wire.pack((worker, lane, moved))
    counting = "HINCRBY", own, "traces", -1
    apply(link, adding, counting, only_if=[(1, ("HEXISTS", own, "traces"))])


def report_full(link: Link, job: str) -> None:
    """Redis has long had no room for a result. The client is told, since it cannot see that."""
    apply(link, ("HSET", key(link, "job", job), "full", 1), only_if=[jobs.while_running(link, job)])


def give_back(link: Link, slot: str, ticket: str) -> None:
    """Counts nothing against the rows."""
    call(link, "release", slot, ticket)


class Held(NamedTuple):
    """An unfinished task. Its stage `has_passed` if any row has come through that."""

    job: str
    task: Task
    needs: Needs
    has_passed: bool


def read_held(link: Link, slot: str, ticket: str) -> Held | None:
    """None unless the slot holds the ticket, and its task is unfinished."""
    if not (reply := link.command("HGET", key(link, "slot", slot, "tasks"), ticket)):
        return None
    held = json.loads(reply)
    own = key(link, "job", held["job"])
    _, record, needs = read(link, ("HGET", f"{own}:tasks", held["id"]), ("HGET", own, "needs"))
    if not record:
        return None
    task = _task(record)
    has_passed = link.command("HEXISTS", own, f"passed {task.stage}")
    return Held(held["job"], task, Needs.from_json(needs), bool(has_passed))


def replace(link: Link, slot: str, ticket: str, parts: Sequence[Task], target: Slot | None) -> bool:
    """Puts other tasks in a task's place. False if that is no longer this slot's alone."""
    records = [{**asdict(part), "target": target and target.id} for part in reversed(parts)]
    known = [{name: x for name, x in each.items() if x is not None} for each in records]
    return bool(call(link, "release", slot, ticket, msgpack.packb(known, use_bin_type=False)))


def count_guilty(link: Link, job: str) -> int:
    """Adds one to the rows that have failed for crashing or hanging, and gives that number."""
    own = key(link, "job", job)
    apply(link, ("HINCRBY", own, "guilty", 1), only_if=[jobs.while_running(link, job)])
    return int(link.command("HGET", own, "guilty") or 0)
