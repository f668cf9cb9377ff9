"""The ledger's operations on a slot and its task, as a worker calls them.

`lua/slots.lua` says what each does. A ticket is the id of the Celery message that brought a task.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.jobs import first_failed
from edgepool.scheduler.ledger.script import call, storable
from edgepool.scheduler.planning.fleet import Needs, Slot

TASK_NAME = "edgepool.stage"
"""The Celery task that the ledger's messages name."""


class Standing(NamedTuple):
    """How the ledger sees a slot, and the jobs whose routes are older than the fleet.

    `doubts` counts the tasks that failed here and then passed elsewhere, since one passed here.
    """

    state: Literal["unknown", "known", "draining", "drained"]
    doubts: int
    stale_jobs: list[str]


@dataclass(frozen=True)
class Claim:
    """A task as the ledger hands it out. With a `verdict`, its row is to fail for that reason.

    `room` is the bytes that its job has set aside in Redis for each row.
    """

    job: str
    opened: str
    id: str
    stage: int
    blob: str
    first: int
    count: int
    now: str
    room: int
    verdict: str | None = None


class Outcome(NamedTuple):
    """What the ledger counts of a task's result. `computing` is in seconds."""

    rows: int
    failures: Mapping[int, str]
    backends: str
    computing: float
    traced: bool


def queue_name(slot: str) -> str:
    """The slot's Celery queue, without the pool's prefix."""
    return f"queue:{slot}"


def greet(link: Link, worker: str) -> None:
    """Raises `Denied`, and records the worker's name, if it speaks another wire version."""
    call(link, "greet", worker)


def join(link: Link, slot: Slot, task_timeout: float) -> None:
    speed = max(slot.speeds.values())
    call(link, "join", slot.id, slot.worker, slot.to_json(), speed, task_timeout)


def beat(
    link: Link, slot: str, working: bool, draining: bool, vitals: Mapping[str, Any]
) -> Standing:
    reply = call(link, "beat", slot, int(working), int(draining), json.dumps(vitals))
    state, doubts, *stale_jobs = (word.decode() for word in reply)
    return Standing(state, int(doubts), stale_jobs)


def leave(link: Link, slot: str) -> None:
    call(link, "leave", slot)


def report_taken_out(link: Link, worker: str, kind: str, fault: str) -> None:
    call(link, "take_out", worker, kind, storable(fault))


def claim(link: Link, slot: str, ticket: str) -> Claim | None:
    """None if the task is no longer this slot's."""
    reply = call(link, "claim", slot, ticket)
    return Claim(**json.loads(reply)) if reply else None


def commit(
    link: Link,
    slot: str,
    ticket: str,
    outcome: Outcome,
    pieces: Sequence[wire.Piece],
    volatile: bool,
    urgent: bool = False,
) -> bool:
    """Whether the result counts."""
    first = [(int(row), storable(outcome.failures[row])) for row in first_failed(outcome.failures)]
    counts = outcome.rows, len(outcome.failures), outcome.backends
    words = slot, ticket, *counts, json.dumps(first), outcome.computing, int(outcome.traced)
    return bool(call(link, "commit", *words, upload=pieces, volatile=volatile, urgent=urgent))


def add_trace(link: Link, job: str, slot: Slot, spans: object) -> None:
    call(link, "trace", job, wire.pack((slot.worker, slot.kind, spans)))


def blame(link: Link, slot: str, ticket: str, reason: str, lacked_memory: bool) -> None:
    call(link, "blame", slot, ticket, reason, int(lacked_memory))


def report_fetched(link: Link, slot: str, nbytes: int) -> None:
    """How much of its task's model has come. 0 says that the transfer is over."""
    call(link, "fetched", slot, nbytes)


def report_full(link: Link, slot: str, ticket: str) -> None:
    call(link, "full", slot, ticket)


def decline(link: Link, slot: str, ticket: str, needs: Needs) -> None:
    call(link, "decline", slot, ticket, needs.to_json())


def fail_job(link: Link, job: str, reason: str) -> None:
    call(link, "fail", job, reason)


def lose_job(link: Link, job: str, reason: str) -> None:
    call(link, "lose", job, reason)
