"""Reads what people who watch a pool are shown beside its fleet: recent work, and lost boards."""

from collections.abc import Mapping, Sequence
from typing import Any

from edgepool.ops.immutable import immutable
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.absences import Absence, read_absences
from edgepool.scheduler.ledger.script import key, read
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.planning.fleet import Fleet
from edgepool.scheduler.planning.rates import CurrentTask, FinishedTask, Period, recent_period


@immutable
class Overview:
    """`periods` has each live slot's latest run of tasks, once one of those has finished."""

    fleet: Fleet
    periods: Mapping[str, Period]
    absences: Sequence[Absence]


def read_overview(link: Link) -> Overview:
    fleet = read_fleet(link)
    lists = (("LRANGE", key(link, "slot", slot, "recent"), 0, -1) for slot in fleet.activity)
    now, *recent = read(link, *lists)
    periods = {
        slot: period
        for (slot, activity), entries in zip(fleet.activity.items(), recent, strict=True)
        if (period := _period(entries, activity, float(now)))
    }
    latest = {(absence.worker, absence.kind): absence for absence in read_absences(link)}
    live = {(slot.worker, slot.kind) for slot in fleet.slots}
    return Overview(fleet, periods, [latest[name] for name in sorted(latest.keys() - live)])


def _period(entries: Sequence[bytes], activity: Mapping[str, Any], now: float) -> Period | None:
    """A slot's tasks overlap, so each is taken to start no sooner than the one before it ended."""
    finished, last = [], 0.0
    for start, end, job, rows, computing in (entry.decode().split() for entry in reversed(entries)):
        times = min(max(float(start), last), float(end)), (last := float(end))
        finished.append(FinishedTask(job, *times, float(rows), float(computing)))
    current = None
    if activity["held"]:
        current = CurrentTask(activity["job"], max(activity["since"], last), activity["rows"])
    return recent_period(finished, current, now)
