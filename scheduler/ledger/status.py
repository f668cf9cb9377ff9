"""Reads the state of jobs and of the fleet from the ledger."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from edgepool.ops.immutable import immutable
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger.absences import is_live
from edgepool.scheduler.ledger.jobs import KEPT_FAILURES
from edgepool.scheduler.ledger.script import Trip, key, pairs, read
from edgepool.scheduler.planning.fleet import Fleet, Needs, Slot, add_tasks


@immutable
class Status:
    """A job at one moment. `done` counts finished rows, the failed ones among them.

    `pace` is the seconds a row that tasks have taken, leaving out each slot's first. `failures`
    has the `row`, the `reason` and any `id` of the first rows that failed.
    """

    job: str
    state: str
    name: str
    priority: int
    count: int
    done: int
    failed: int
    opened: float
    seconds: float
    running_seconds: float
    ended_ago: float
    expires_in: float | None
    submitted: bool
    collected: bool
    error: str | None
    row_error: str | None
    failures: Sequence[Mapping[str, Any]]
    pace: float | None
    unfinished: int
    is_full: bool
    traces_due: int
    notes: Mapping[str, Any]
    needs: Needs
    ready: Mapping[int, int]
    workers: dict[str, dict[str, Any]]

    @property
    def tasks(self) -> int:
        return sum(worker["tasks"] for worker in self.workers.values())


_FIELDS = (
    *("state", "name", "count", "priority", "opened", "started", "ended", "keep", "collected"),
    *("error", "done", "failed", "busy", "timed", "traces", "full", "needs", "notes"),
    *("failures", "row_error"),  # Earlier releases kept these two here.
)


def read_status(link: Link, job: str) -> Status:
    trip = Trip(link)
    ask_for_status(trip, job)
    return status_from(link, job, *trip.send())


def ask_for_status(trip: Trip, job: str) -> None:
    """Adds one reply to the trip, for `status_from`."""
    own = key(trip.link, "job", job)
    read(
        trip,
        ("ZSCORE", key(trip.link, "jobs"), job),
        ("HMGET", own, *_FIELDS),
        ("HLEN", f"{own}:tasks"),
        ("LRANGE", f"{own}:failures", 0, -1),
        *(("HGETALL", f"{own}:{part}") for part in ("tally", "queued", "names")),
    )


def status_from(link: Link, job: str, reply: Sequence[Any]) -> Status:
    time, expires, values, unfinished, failed_rows, *hashes = reply
    if expires is None or float(expires) < (now := float(time)):
        raise JobGone(
            f"The job {job} is gone from the pool at {link.address}, or was never there. Jobs "
            "expire, and go if Redis restarts without its data. `edgepool jobs` lists what is left."
        )
    stored = zip(_FIELDS, values, strict=True)
    found = {name: x.decode(errors="replace") for name, x in stored if x is not None}
    tally, queued, names = map(pairs, hashes)
    failures = [*json.loads(found.get("failures", "[]")), *map(json.loads, failed_rows)]
    for failure in failures:
        if id := names.get(str(failure["row"])):
            failure["id"] = id
    end, expires_in = float(found.get("ended", now)), float(expires) - now
    return Status(
        job=job,
        state=found["state"],
        name=found["name"],
        priority=int(found["priority"]),
        count=int(found["count"]),
        done=int(found.get("done", 0)),
        failed=int(found.get("failed", 0)),
        opened=float(found["opened"]),
        seconds=end - float(found["opened"]),
        running_seconds=end - float(found.get("started", end)),
        ended_ago=now - end,
        expires_in=expires_in if math.isfinite(expires_in) else None,
        submitted="keep" in found,
        collected="collected" in found,
        error=found.get("error"),
        row_error=found.get("row_error", failures[0]["reason"] if failures else None),
        failures=failures[:KEPT_FAILURES],
        pace=float(found["busy"]) / int(found["timed"]) if "timed" in found else None,
        unfinished=unfinished,
        is_full="full" in found,
        traces_due=int(found.get("traces", 0)),
        notes=json.loads(found["notes"]),
        needs=Needs.from_json(found["needs"]),
        ready={int(stage): int(count) for stage, count in queued.items() if int(count) > 0},
        workers=_workers(tally),
    )


def _workers(tally: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    workers: dict[str, dict[str, Any]] = {}
    for field, tasks in sorted(tally.items()):
        name, _, backends = field.rpartition(" ")
        add_tasks(workers, name, int(tasks), filter(None, backends.split(",")))
    return workers


def read_statuses(link: Link) -> list[Status]:
    """Every job, oldest first."""
    trip, statuses = Trip(link), []
    jobs = [job.decode() for job in link.command("ZRANGE", key(link, "jobs"), 0, -1)]
    for job in jobs:
        ask_for_status(trip, job)
    for job, reply in zip(jobs, trip.send() if jobs else (), strict=True):
        with contextlib.suppress(JobGone):
            statuses.append(status_from(link, job, reply))
    return sorted(statuses, key=lambda status: status.opened)


def read_fleet(link: Link) -> Fleet:
    trip = Trip(link)
    ask_for_fleet(trip)
    return fleet_from(*trip.send())


def ask_for_fleet(trip: Trip) -> None:
    """Adds one reply to the trip, for `fleet_from`."""
    link = trip.link
    read(
        trip,
        ("slots",),
        ("ZCARD", key(link, "slots")),
        ("HGETALL", key(link, "refused")),
        ("HGET", key(link, "pool"), "rows"),
        ("ZRANGE", key(link, "leases"), -1, -1, "WITHSCORES"),
    )


_slot_of = functools.lru_cache(4096)(Slot.from_json)
"""A slot's record never changes, and a client reads the fleet several times for each job."""


def fleet_from(reply: Sequence[Any]) -> Fleet:
    time, live, leases, refused, rows, earlier = reply
    activity = {}
    for slot, (flat, tasks) in json.loads(live).items():
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        held = sorted(map(json.loads, tasks), key=lambda task: task["since"])
        oldest = {name: held[0][name] for name in ("job", "since", "rows")} if held else {}
        activity[slot] = {**fields, **oldest, "held": len(held)}
    slots = [_slot_of(fields["record"]) for fields in activity.values()]
    return Fleet(
        slots=sorted(slots, key=lambda slot: (slot.worker, slot.kind, slot.id)),
        activity=activity,
        now=float(time),
        silent=max(leases - len(slots), 0),
        refused=pairs(refused),
        rows_done=int(rows or 0),
        has_outdated=bool(earlier) and is_live(float(earlier[1]), float(time)),
    )
