"""Jobs and workers as plain values: what `--json` prints and the dashboard draws."""

import itertools
import json
import statistics
from collections.abc import Sequence
from typing import Any

from edgepool.scheduler.ledger.overview import Overview
from edgepool.scheduler.ledger.status import Status
from edgepool.scheduler.planning.fleet import SPEED_UPS, Fleet, Need, Needs, Slot
from edgepool.scheduler.planning.routing import capable, unmet


def why_it_waits(status: Status, fleet: Fleet) -> str | None:
    if status.state != "running":
        return None
    if status.is_full:
        return "Redis has no room for its results. Collect or cancel other jobs"
    problem = unmet(status.needs, fleet.open)
    return problem and _valid(problem)


def job_report(status: Status, overview: Overview) -> dict[str, Any]:
    """`rows` counts those that have a result so far, and `total` all that the job has."""
    fleet, is_running = overview.fleet, status.state == "running"
    waiting = why_it_waits(status, fleet)
    holders = [slot for slot in fleet.slots if fleet.activity[slot.id].get("job") == status.job]
    rate = 0 if waiting else _rate(status, overview)
    left = status.count - status.done - status.notes.get("resumed", 0)
    holds_results = status.state == "done" and status.submitted and not status.collected
    return {
        "job": status.job,
        "state": status.state,
        "phase": "waiting" if waiting else _phase(status, is_at_work=bool(holders or rate)),
        "model": status.name,
        "priority": status.priority,
        "rows": status.done,
        "total": status.count,
        "failed": status.failed,
        "resumed": 0,
        "skipped": 0,
        "truncated": 0,
        **status.notes,
        "seconds": round(status.seconds, 3),
        "rate": round(rate, 3),
        "seconds_left": round(left / rate) if is_running and rate else None,
        "expires_in": round(status.expires_in or 0) if holds_results else None,
        "collected": status.collected,
        "waiting": waiting,
        "error": status.error,
        "row_error": status.row_error,
        "failures": [
            {"id": failure.get("id", failure["row"]), "reason": failure["reason"]}
            for failure in sorted(status.failures, key=lambda failure: failure["row"])
        ],
        "tasks": status.tasks,
        "slots": len(holders),
        "weights": sum(need.weights for need in status.needs.stages),
        "fetching": {slot.worker: n for slot in holders if (n := _fetched(slot, fleet))},
        "workers": status.workers,
        "stages": _stages(status, fleet),
    }


def at_work_first(jobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Jobs that hold a slot, other unfinished ones in their turn, then the rest, newest first."""
    unfinished = [job for job in jobs if job["state"] == "running"]
    unfinished.sort(key=lambda job: (not job["slots"], job["phase"] != "running", -job["priority"]))
    return unfinished + [job for job in reversed(jobs) if job["state"] != "running"]


def capability(need: Need, needs: Needs) -> str:
    extras = (*sorted(needs.abilities.modules), *needs.tags, *need.tags)
    return _valid("|".join(need.backends) + "".join(f" +{extra}" for extra in extras))


def _valid(text: str) -> str:
    """A job that 0.1.0 stored may require a tag that is not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def _phase(status: Status, is_at_work: bool) -> str:
    """The state as people would name it."""
    if status.state == "running":
        return "running" if is_at_work else "queued"
    return (
        "failed" if status.state == "done" and 0 < status.count == status.failed else status.state
    )


def _rate(status: Status, overview: Overview) -> float:
    """The recent rate of a running job, and the mean of one that has ended."""
    if status.state != "running":
        return status.done / status.running_seconds if status.running_seconds > 0 else 0
    started = overview.fleet.now - status.running_seconds
    return sum(period.rate_of(status.job, started) for period in overview.periods.values())


def _stages(status: Status, fleet: Fleet) -> list[dict[str, Any]]:
    slots = [slot for slot in fleet.open if status.needs.admits(slot)]
    stages = []
    for index, need in enumerate(status.needs.stages):
        live = {need.backend_on(slot) for slot in capable(need, slots)}
        stages.append(
            {
                "backends": [name for name in need.backends if name in live] or need.backends[:1],
                "capability": capability(need, status.needs),
                "workloads": need.nodes,
                "queued": status.ready.get(index, 0),
            }
        )
    return stages


def absence_reports(overview: Overview) -> list[dict[str, Any]]:
    """One for each slot. `since` is on the broker's clock, and was `seconds` ago."""
    return [
        {
            "name": absence.worker,
            "slot": absence.kind,
            "state": "taken out" if absence.fault else "lost",
            "since": round(absence.since),
            "seconds": round(max(overview.fleet.now - absence.since, 0)),
            "reason": absence.fault or "it stopped answering",
        }
        for absence in overview.absences
    ]


def pool_rate(overview: Overview) -> float:
    return sum(period.rate() for period in overview.periods.values())


def worker_reports(overview: Overview) -> list[dict[str, Any]]:
    groups = itertools.groupby(overview.fleet.slots, key=lambda slot: slot.worker)
    return [_worker(name, list(slots), overview) for name, slots in groups]


def _worker(name: str, slots: Sequence[Slot], overview: Overview) -> dict[str, Any]:
    activities = [overview.fleet.activity[slot.id] for slot in slots]
    details = [_slot(slot, overview) for slot in slots]
    state = "busy" if any(slot["job"] for slot in details) else "idle"
    known = [slot["shares"] for slot in details if slot["shares"]]
    shares = {
        use: round(statistics.fmean(x[use] for x in known), 3) for use in next(iter(known), ())
    }
    return {
        "name": name,
        "backends": list(dict.fromkeys(backend for slot in slots for backend in slot.speeds)),
        "tags": list(slots[0].tags),
        "decoders": sorted(slots[0].abilities.modules),
        "state": "draining" if any("draining" in activity for activity in activities) else state,
        "rate": round(sum(slot["rate"] for slot in details), 3),
        "shares": shares or None,
        "tasks": sum(slot["tasks"] for slot in details),
        "memory": sum(slot.memory for slot in slots),
        **dict.fromkeys(("temperature", "throttled", "free_memory")),
        **json.loads(activities[0].get("vitals", "{}")),
        **{key: value for key, value in slots[0].board.items() if key != SPEED_UPS},
        "slots": details,
    }


def _slot(slot: Slot, overview: Overview) -> dict[str, Any]:
    activity, period = overview.fleet.activity[slot.id], overview.periods.get(slot.id)
    shares = period.shares() if period else None
    if _fetched(slot, overview.fleet):
        shares = {"computing": 0, "transferring": 1, "waiting": 0}
    return {
        "kind": slot.kind,
        "device": slot.device,
        "threads": slot.threads,
        "speeds": dict(slot.speeds),
        SPEED_UPS: slot.board.get(SPEED_UPS, {}),
        "link": slot.link,
        "job": activity.get("job"),
        "tasks": int(activity.get("tasks", 0)),
        "rate": period.rate() if period else 0,
        "shares": shares,
    }


def _fetched(slot: Slot, fleet: Fleet) -> int:
    """The bytes that have come of a model that is on its way to the slot."""
    return int(fleet.activity[slot.id].get("fetched", 0))
