"""Removes dead slots, expired jobs and unused queues. Each heartbeat and the broker do this."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger import slots
from edgepool.scheduler.ledger.absences import is_live
from edgepool.scheduler.ledger.queues import deletion
from edgepool.scheduler.ledger.script import Trip, apply, key, pairs, read
from edgepool.scheduler.ledger.upgrade import EARLIER_KEYS, take_over
from edgepool.scheduler.planning.capability import Capability

_UNUSED_SECONDS = 600
"""A queue stays this long after its last job, so that the next finds slots subscribed."""


class Standing(NamedTuple):
    """How the ledger sees a slot.

    `doubts` counts the tasks that ever failed here and then passed elsewhere.
    """

    is_known: bool
    is_draining: bool
    doubts: int
    tickets: list[str]


def beat(link: Link, slot: str, vitals: Mapping[str, Any]) -> Standing:
    """Renews a slot's lease, and does the chores."""
    trip, own = Trip(link), key(link, "slot", slot)
    trip.call("beat", slot, json.dumps(vitals))
    read(trip, ("HMGET", own, "joined", "draining", "doubts"), ("HKEYS", f"{own}:tasks"))
    ask_for_chores(trip)
    _, (_, (joined, draining, doubts), tickets), *chores = trip.send()
    do_chores(link, *chores)
    return Standing(bool(joined), bool(draining), int(doubts or 0), [x.decode() for x in tickets])


def ask_for_chores(trip: Trip) -> None:
    """Adds two replies to the trip, for `do_chores`."""
    trip.call("reap")
    oldest = "ZRANGE", key(trip.link, "queues"), 0, 0, "WITHSCORES"
    # A lease may also end too far ahead, if Redis's clock was set back.
    ends = (("ZRANGE", key(trip, "slots"), *end, "WITHSCORES") for end in ((0, 7), (-1, -1)))
    read(trip, *ends, oldest, ("EXISTS", *(key(trip.link, name) for name in EARLIER_KEYS)))


def do_chores(link: Link, may_remove: int | None, found: Sequence[Any]) -> None:
    now, first, last, oldest, has_earlier_keys = found
    for slot, lease in pairs([*first, *last]).items() if may_remove else ():
        if not is_live(float(lease), float(now)):
            slots.remove(link, slot, lease)
    if oldest and float(now) - float(oldest[1]) > _UNUSED_SECONDS:
        _delete_unused_queues(link, float(now))
    if has_earlier_keys:
        take_over(link)


def _delete_unused_queues(link: Link, now: float) -> None:
    queues, before = key(link, "queues"), now - _UNUSED_SECONDS
    old = "ZRANGE", queues, "-inf", before, "BYSCORE", "WITHSCORES"
    _, flat, jobs = read(link, old, ("ZRANGE", key(link, "jobs"), 0, -1))
    _, *states = read(link, *(("HGET", key(link, "job", job.decode()), "state") for job in jobs))
    running = {job for job, state in zip(jobs, states, strict=True) if state == b"running"}
    _, *values = read(link, *(("HVALS", key(link, "job", job.decode())) for job in running))
    used, trip = {value for each in values for value in each}, Trip(link)
    for record, time in pairs(flat).items():
        queue = Capability.from_json(record).queue
        # A job that has been routed anew may still have messages in its old queue.
        sent = link.command("ZRANGE", key(link, "queue", queue, "sent"), 0, -1)
        if queue.encode() in used or any(entry.split()[0] in running for entry in sent):
            apply(trip, ("ZADD", queues, "XX", now, record))
        else:
            ending = deletion(link, queue), ("ZREM", queues, record), slots.revising(link)
            apply(trip, *ending, only_if=[(time, ("ZSCORE", queues, record))])
    apply(trip, ("ZREMRANGEBYSCORE", key(link, "priorities"), "-inf", before))
    trip.send()
