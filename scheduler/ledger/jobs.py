"""The ledger's operations on a job, as a client calls them. `lua/jobs.lua` says what each does."""

import heapq
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Argument, Link
from edgepool.scheduler.ledger.script import Guard, Trip, apply, call, key, read, storable
from edgepool.scheduler.planning.capability import capabilities
from edgepool.scheduler.planning.fleet import Fleet, Needs
from edgepool.scheduler.planning.turns import FIRST_COST

FORM_BLOB = "form"
"""Holds the form of a submitted job's results, and its ids."""
KEPT_FAILURES = 10
_IDS_A_PIECE = 256


def open_job(link: Link | Trip, job: str, fields: Mapping[str, Argument]) -> None:
    """Replaces any job of this id."""
    call(link, "open", job, *itertools.chain(*fields.items()))


def attach_form(link: Link | Trip, job: str, pieces: Sequence[wire.Piece]) -> None:
    call(link, "attach", job, FORM_BLOB, upload=pieces)


def attach_ids(link: Link | Trip, job: str, ids: Sequence[str | int]) -> None:
    """Lets the ledger name the first rows that fail."""
    runs = (ids[start : start + _IDS_A_PIECE] for start in range(0, len(ids), _IDS_A_PIECE))
    pieces = [json.dumps([storable(str(id)) for id in run]).encode() for run in runs]
    call(link, "attach", job, "ids", upload=pieces)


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


def seal(link: Link, job: str, keep_seconds: int | None = None) -> int:
    """Says that no more rows will come. Returns how many batches the job has had."""
    return int(call(link, "seal", job, *filter(None, [keep_seconds])))


def mark_collected(link: Link, job: str) -> None:
    call(link, "collected", job)


def cancel(link: Link, job: str) -> None:
    call(link, "stop", job, "cancelled", "It was cancelled.")


def forget(link: Link, job: str) -> None:
    call(link, "forget", job)


def fail(link: Link, job: str, reason: str) -> None:
    call(link, "stop", job, "failed", storable(reason))


def lose(link: Link, job: str, reason: str) -> None:
    """Some of the job's data is missing. The client of a run then sends again what it needs."""
    if link.command("HEXISTS", key(link, "job", job), "keep"):
        fail(link, job, reason)
    else:
        forget(link, job)


def while_running(link: Link, job: str) -> Guard:
    return "running", ("HGET", key(link, "job", job), "state")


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
    routes = [(each.queue, each.to_json()) for each in capabilities(needs, fleet.open)]
    call(link, "route", job, needs.to_json(), FIRST_COST, *itertools.chain(*routes))
