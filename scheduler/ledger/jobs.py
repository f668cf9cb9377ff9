"""The ledger's operations on a job, as a client calls them. `lua/jobs.lua` has their steps."""

import heapq
import json
from collections.abc import Iterable, Sequence

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.ledger.script import Guard, Trip, apply, call, key, read, storable
from edgepool.scheduler.planning.capability import capabilities
from edgepool.scheduler.planning.fleet import Fleet, Needs
from edgepool.scheduler.planning.turns import FIRST_COST

FORM_BLOB = "form"
"""Holds the form of a submitted job's results, and its ids."""
KEPT_FAILURES = 10
_IDS_A_PIECE = 256


def attach_ids(link: Link | Trip, job: str, ids: Sequence[str | int]) -> None:
    """Lets the ledger name the first rows that fail."""
    runs = (ids[start : start + _IDS_A_PIECE] for start in range(0, len(ids), _IDS_A_PIECE))
    pieces = [json.dumps([storable(str(id)) for id in run]).encode() for run in runs]
    attach(link, job, "ids", pieces)


def attach(link: Link | Trip, job: str, name: str, pieces: Sequence[wire.Piece]) -> None:
    """Keeps what collecting needs beside the results, where it is deleted with them."""
    apply(link, ("keep_upload", job, name), only_if=[while_running(link, job)], upload=pieces)


def first_failed(rows: Iterable[int]) -> list[int]:
    """Of a batch's failed rows, those that the ledger may keep."""
    return heapq.nsmallest(KEPT_FAILURES, rows)


def name_failure(link: Link, job: str, row: int, id: str | int) -> None:
    naming = "HSET", key(link, "job", job, "names"), row, storable(str(id))
    apply(link, naming, only_if=[(1, ("EXISTS", key(link, "job", job)))])


def attached_ids(link: Link, job: str, rows: Sequence[int]) -> dict[int, str]:
    """The ids of some rows, if the job has attached those."""
    ids = key(link, "job", job, "blob", "ids")
    pieces = link.exchange([("LINDEX", ids, row // _IDS_A_PIECE) for row in rows])
    found = zip(rows, pieces, strict=True)
    return {row: json.loads(piece)[row % _IDS_A_PIECE] for row, piece in found if piece}


def after_batches(link: Link | Trip, job: str, count: int) -> Guard:
    return count or None, ("HGET", key(link, "job", job), "added")


def seal(
    link: Link | Trip, job: str, keep_seconds: int | None = None, only_if: Sequence[Guard] = ()
) -> None:
    """Says that no more rows will come. With `keep_seconds` the job no longer needs its client."""
    own = key(link, "job", job)
    commands: list[Command] = [("HSET", own, "sealed", 1)]
    if keep_seconds:
        commands += [("HSET", own, "keep", keep_seconds), ("ZADD", key(link, "jobs"), "inf", job)]
    apply(link, *commands, ("finish_if_done", job), only_if=[while_running(link, job), *only_if])


def mark_collected(trip: Trip, job: str) -> None:
    own = key(trip, "job", job)
    apply(trip, ("HSET", own, "state", "done"), only_if=[while_running(trip, job)])
    apply(trip, ("HSET", own, "collected", 1), ("close", job), only_if=[_once_done(trip, job)])


def cancel(link: Link, job: str) -> None:
    """A job that is done can be cancelled until it has been collected."""
    trip, stopping = Trip(link), _stopping(link, job, "cancelled", "It was cancelled.")
    uncollected = None, ("HGET", key(link, "job", job), "collected")
    apply(trip, *stopping, only_if=[while_running(link, job)])
    apply(trip, *stopping, only_if=[_once_done(link, job), uncollected])
    trip.send()


def _stopping(link: Link, job: str, state: str, reason: str) -> list[Command]:
    own = key(link, "job", job)
    return [("HSET", own, "state", state, "error", reason), ("HDEL", own, "warm"), ("close", job)]


def forget(link: Link, job: str) -> None:
    call(link, "forget", job)


def fail(link: Link, job: str, reason: str) -> None:
    stopping = _stopping(link, job, "failed", storable(reason))
    apply(link, *stopping, only_if=[while_running(link, job)])


def lose(link: Link, job: str, reason: str) -> None:
    """Some of the job's data is missing. The client of a run then sends again what it needs."""
    if link.command("HEXISTS", key(link, "job", job), "keep"):
        fail(link, job, reason)
    else:
        forget(link, job)


def while_running(link: Link | Trip, job: str) -> Guard:
    return "running", ("HGET", key(link, "job", job), "state")


def _once_done(link: Link | Trip, job: str) -> Guard:
    return "done", ("HGET", key(link, "job", job), "state")


def reserved_by_others(link: Link, job: str) -> int:
    """The bytes that other jobs have set aside and not yet taken.

    A job has `room` for each row, of which `growth` is not yet taken when the row has been added.
    """
    others = [x.decode() for x in link.command("ZRANGE", key(link, "jobs"), 0, -1)]
    names = "state", "count", "done", "sealed", "room", "growth"
    _, *found = read(link, *(("HMGET", key(link, "job", x), *names) for x in others if x != job))
    return sum(
        (int(count) - int(done or 0)) * int(growth if sealed else room)
        for state, count, done, sealed, room, growth in found
        if state == b"running" and room
    )


def set_routes(link: Link | Trip, job: str, needs: Needs, fleet: Fleet) -> None:
    """Stores the job's needs, and names the queue that each of its stages goes to."""
    own = key(link, "job", job)
    commands: list[Command] = [("HSET", own, "needs", needs.to_json(), "cost", FIRST_COST)]
    for stage, each in enumerate(capabilities(needs, fleet.open)):
        commands.append(("HSET", own, f"queue {stage}", each.queue))
        commands += [("need", each.to_json()), ("line_up", job, stage)]
    apply(link, *commands, only_if=[while_running(link, job)])
