"""Jobs and workers as plain values: what `--json` prints and the dashboard draws."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from edgepool.scheduler.ledger.status import Status
from edgepool.scheduler.planning.fleet import Fleet, Slot
from edgepool.scheduler.planning.routing import capable, unmet

_RECENT_SECONDS = 2


def job_report(status: Status, fleet: Fleet) -> dict[str, Any]:
    """`rows` counts those that have a result so far, and `total` all that the job has."""
    is_running = status.state == "running"
    waiting = unmet(status.needs, fleet.open) if is_running else None
    if is_running and status.is_full:
        waiting = "Redis has no room for its results. Collect or cancel other jobs"
    rate = status.done / status.running_seconds if status.running_seconds > 0 else 0
    holds_results = status.state == "done" and status.submitted and not status.collected
    return {
        "job": status.job,
        "state": status.state,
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
        "seconds_left": round((status.count - status.done) / rate) if is_running and rate else None,
        "expires_in": round(status.expires_in or 0) if holds_results else None,
        "collected": status.collected,
        "waiting": waiting,
        "error": status.error,
        "row_error": status.row_error,
        "tasks": status.tasks,
        "workers": status.workers,
        "stages": _stages(status, fleet),
    }


def _stages(status: Status, fleet: Fleet) -> list[dict[str, Any]]:
    slots = [slot for slot in fleet.open if status.needs.admits(slot)]
    stages = []
    for index, need in enumerate(status.needs.stages):
        live = {need.backend_on(slot) for slot in capable(need, slots)}
        stages.append(
            {
                "backends": [name for name in need.backends if name in live] or need.backends[:1],
                "capability": "|".join(need.backends)
                + "".join(f" +{module}" for module in sorted(status.needs.abilities.modules))
                + "".join(f" +{t}" for t in (*status.needs.tags, *need.tags)),
                "workloads": need.nodes,
                "queued": status.ready.get(index, 0),
            }
        )
    return stages


def worker_reports(fleet: Fleet) -> list[dict[str, Any]]:
    groups = itertools.groupby(fleet.slots, key=lambda slot: slot.worker)
    return [_worker(name, list(slots), fleet) for name, slots in groups]


def _worker(name: str, slots: Sequence[Slot], fleet: Fleet) -> dict[str, Any]:
    activities = [fleet.activity[slot.id] for slot in slots]
    details = [_slot(slot, fleet.activity[slot.id], fleet.now) for slot in slots]
    state = "busy" if any(slot["job"] for slot in details) else "idle"
    return {
        "name": name,
        "backends": list(dict.fromkeys(backend for slot in slots for backend in slot.speeds)),
        "tags": list(slots[0].tags),
        "decoders": sorted(slots[0].abilities.modules),
        "state": "draining" if any("draining" in activity for activity in activities) else state,
        "rate": round(sum(slot["rate"] for slot in details), 3),
        "tasks": sum(slot["tasks"] for slot in details),
        "memory": sum(slot.memory for slot in slots),
        **dict.fromkeys(("temperature", "throttled", "free_memory")),
        **json.loads(activities[0].get("vitals", "{}")),
        **slots[0].board,
        "slots": details,
    }


def _slot(slot: Slot, activity: Mapping[str, str], now: float) -> dict[str, Any]:
    """`rate` is the rows a second of its last task, while it is at work."""
    is_working = "job" in activity or now - float(activity.get("last", 0)) < _RECENT_SECONDS
    pace = float(activity.get("pace", 0))
    return {
        "kind": slot.kind,
        "device": slot.device,
        "threads": slot.threads,
        "speeds": dict(slot.speeds),
        "link": slot.link,
        "job": activity.get("job"),
        "tasks": int(activity.get("tasks", 0)),
        "rate": 1 / pace if is_working and pace else 0,
    }
