"""Slots that left without being drained are remembered, so that people see what is missing."""

import json
from collections.abc import Mapping

from edgepool.ops.immutable import immutable
from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.ledger.script import apply, key, pairs, read, storable

LEASE_SECONDS = 6
"""As in `lua/slots.lua`."""
_REMEMBERED_SECONDS = 86400
_MOST_ABSENCES = 256


@immutable
class Absence:
    """A slot that left without being drained. It was taken out for a `fault`, or else lost."""

    worker: str
    kind: str
    since: float
    fault: str | None = None


def is_live(lease: float, now: float) -> bool:
    """A lease that ends too far ahead was given before Redis's clock was set back."""
    return now < lease < now + 2 * LEASE_SECONDS


def loss(fields: Mapping[str, str], lease: float, now: float) -> Absence | None:
    """For a slot whose lease has lapsed, unless it was leaving anyway."""
    if "draining" in fields or "record" not in fields:
        return None
    record = json.loads(fields["record"])
    return Absence(record["worker"], record["kind"], min(lease - LEASE_SECONDS, now))


def noting(link: Link, absence: Absence) -> list[Command]:
    """Commands that put the absence in the place of any earlier one of its slot."""
    entry = {"worker": absence.worker, "kind": absence.kind, "fault": absence.fault}
    absent = key(link, "absent")
    return [
        *(("ZREM", absent, earlier) for earlier in _entries(link, absence.worker, absence.kind)),
        ("ZADD", absent, absence.since, json.dumps(entry)),
        ("ZREMRANGEBYRANK", absent, 0, -_MOST_ABSENCES - 1),
    ]


def note_taken_out(link: Link, worker: str, kind: str, fault: str) -> None:
    apply(link, *noting(link, Absence(worker, kind, float(read(link)[0]), storable(fault))))


def _entries(link: Link, worker: str, kind: str | None) -> list[bytes]:
    return [
        entry
        for entry in link.command("ZRANGE", key(link, "absent"), 0, -1)
        if (absence := json.loads(entry))["worker"] == worker and kind in (None, absence["kind"])
    ]


def forget_absences(link: Link, worker: str, kind: str | None = None) -> int:
    """Without a `kind`, for all the worker's slots. Returns how many there were."""
    if entries := _entries(link, worker, kind):
        link.command("ZREM", key(link, "absent"), *entries)
    return len(entries)


def read_lapsed(link: Link) -> list[tuple[str, str, Absence]]:
    """Lost slots that nobody has removed yet, with their leases."""
    time, leases = read(link, ("ZRANGE", key(link, "slots"), 0, -1, "WITHSCORES"))
    found, now = [], float(time)
    for slot, lease in pairs(leases).items():
        if float(lease) < now:
            fields = pairs(read(link, ("HGETALL", key(link, "slot", slot)))[1])
            if absence := loss(fields, float(lease), now):
                found.append((slot, lease, absence))
    return found


def read_absences(link: Link) -> list[Absence]:
    """Oldest first. Lapsed leases count too, since a pool may have nobody left to remove them."""
    found = [absence for _, _, absence in read_lapsed(link)]
    now, noted = read(link, ("ZRANGE", key(link, "absent"), 0, -1, "WITHSCORES"))
    found += [Absence(**json.loads(x), since=float(since)) for x, since in pairs(noted).items()]
    recent = (absence for absence in found if absence.since > float(now) - _REMEMBERED_SECONDS)
    return sorted(recent, key=lambda absence: absence.since)
