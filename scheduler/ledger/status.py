"""Reads the state of jobs and of the fleet from the ledger."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger.script import call, key
from edgepool.scheduler.planning.fleet import Fleet, Needs, add_tasks


@dataclass(frozen=True)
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
    notes: Mapping[str, int]
    needs: Needs
    ready: Mapping[int, int]
    workers: dict[str, dict[str, Any]]

    @property
    def tasks(self) -> int:
        return sum(worker["tasks"] for worker in self.workers.values())


def read_status(link: Link, job: str) -> Status:
    return status_from(link, job, call(link, "status", job))


def status_from(link: Link, job: str, reply: bytes | None) -> Status:
    if reply is None:
        raise JobGone(
            f"The job {job} is gone from the pool at {link.address}, or was never there. Jobs "
            "expire, and go if Redis restarts without its data. `edgepool jobs` lists what is left."
        )
    found = json.loads(reply)
    end = float(found.get("ended", found["now"]))
    expires_in = float(found["expires"]) - found["now"]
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
        ended_ago=found["now"] - end,
        expires_in=expires_in if math.isfinite(expires_in) else None,
        submitted="keep" in found,
        collected="collected" in found,
        error=found.get("error"),
        row_error=found.get("row_error"),
        failures=json.loads(found.get("failures", "[]")),
        pace=float(found["busy"]) / int(found["timed"]) if "timed" in found else None,
        unfinished=found["unfinished"],
        is_full="full" in found,
        traces_due=int(found.get("traces", 0)),
        notes=json.loads(found["notes"]),
        needs=Needs.from_json(found["needs"]),
        ready={int(stage): count for stage, count in found["ready"].items()},
        workers=_workers(found["tally"]),
    )


def _workers(tally: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    workers: dict[str, dict[str, Any]] = {}
    for field, tasks in sorted(tally.items()):
        name, _, backends = field.rpartition(" ")
        add_tasks(workers, name, int(tasks), filter(None, backends.split(",")))
    return workers


def read_statuses(link: Link) -> list[Status]:
    """Every job, oldest first."""
    statuses = []
    for job in link.command("ZRANGE", key(link, "jobs"), 0, -1):
        try:
            statuses.append(read_status(link, job.decode()))
        except JobGone:
            continue
    return sorted(statuses, key=lambda status: status.opened)


def read_fleet(link: Link) -> Fleet:
    return Fleet.from_json(call(link, "fleet"))
