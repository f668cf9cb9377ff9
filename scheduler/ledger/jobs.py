"""The ledger's operations on a job, as a client calls them. `lua/jobs.lua` says what each does."""

import heapq
import json
from collections.abc import Iterable, Mapping, Sequence

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.script import Trip, call, storable
from edgepool.scheduler.planning.fleet import Fleet, Needs
from edgepool.scheduler.planning.routing import Routes, route

FORM_BLOB = "form"
"""Holds the form of a submitted job's results, and its ids."""
KEPT_FAILURES = 10
_IDS_A_PIECE = 256


def open_job(
    link: Link | Trip,
    job: str,
    name: str,
    rows: int,
    priority: int,
    needs: Needs,
    notes: Mapping[str, int],
) -> None:
    """Replaces any job of this id."""
    described = needs.to_json(), json.dumps(notes)
    counts = rows, priority, len(needs.stages)
    call(link, "open", job, name.encode(errors="replace"), *counts, *described)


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
    call(link, "name_failure", job, row, storable(str(id)))


def seal(link: Link, job: str, keep_seconds: int | None = None) -> int:
    """Says that no more rows will come. Returns how many batches the job has had."""
    return int(call(link, "seal", job, *filter(None, [keep_seconds])))


def mark_collected(link: Link, job: str) -> None:
    call(link, "collected", job)


def cancel(link: Link, job: str) -> None:
    call(link, "cancel", job)


def forget(link: Link, job: str) -> None:
    call(link, "forget", job)


def drain_worker(link: Link, name: str) -> bool:
    """A worker that is absent is forgotten. False if none has the name."""
    return bool(call(link, "drain", name))


def reroute(link: Link, job: str, fleet: Fleet) -> None:
    """Any member of the pool may route a job. The ledger keeps the routes for the newest fleet."""
    if (reply := call(link, "routes", job)) is None:
        return
    found = json.loads(reply)
    needs = Needs.from_json(found["needs"])
    previous = {
        slot: {stage for stage, mark in enumerate(marks) if mark == "1"}
        for slot, marks in found["routes"].items()
    }
    set_routes(link, job, needs, fleet, previous)


def set_routes(link: Link | Trip, job: str, needs: Needs, fleet: Fleet, previous: Routes) -> None:
    fields = []
    for slot, stages in route(needs, fleet.open, previous).items():
        if stages:
            fields += [slot, "".join("01"[n in stages] for n in range(len(needs.stages)))]
    call(link, "route", job, fleet.epoch, *fields)
