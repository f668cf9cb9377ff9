"""Reads what people who watch a pool are shown beside its fleet: recent work, and lost boards."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.script import call
from edgepool.scheduler.planning.fleet import Fleet
from edgepool.scheduler.planning.rates import CurrentTask, FinishedTask, Period, recent_period


@dataclass(frozen=True)
class Absence:
    """A slot that left without being drained. It was taken out for a `fault`, or else lost."""

    worker: str
    kind: str
    since: float
    fault: str | None = None


@dataclass(frozen=True)
class Overview:
    """`periods` has each live slot's latest run of tasks, once one of those has finished."""

    fleet: Fleet
    periods: Mapping[str, Period]
    absences: Sequence[Absence]


def read_overview(link: Link) -> Overview:
    reply, more = call(link, "overview")
    fleet, found = Fleet.from_json(reply), json.loads(more)
    periods = {
        slot: recent
        for slot, activity in fleet.activity.items()
        if (recent := _period(found["recent"][slot], activity, fleet.now))
    }
    latest = {
        (absence.worker, absence.kind): absence
        for absence in sorted((Absence(**x) for x in found["absent"]), key=lambda x: x.since)
    }
    live = {(slot.worker, slot.kind) for slot in fleet.slots}
    return Overview(fleet, periods, [latest[name] for name in sorted(latest.keys() - live)])


def _period(entries: Sequence[str], activity: Mapping[str, str], now: float) -> Period | None:
    finished = [FinishedTask(job, *map(float, rest)) for job, *rest in map(str.split, entries)]
    job = activity.get("job")
    if job and not finished and "pace" in activity:  # Redis restarted, or the slot keeps no list.
        end = float(activity["last"])
        return Period(
            start := end - float(activity["pace"]), end, [FinishedTask(job, start, end, 1, None)]
        )
    current = job and CurrentTask(job, float(activity["since"]), float(activity.get("rows", 0)))
    return recent_period(finished, current or None, now)
