"""A slot's life in the ledger: it joins, is drained, and leaves or is removed."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.ledger.absences import (
    LEASE_SECONDS,
    forget_absences,
    loss,
    noting,
    read_lapsed,
)
from edgepool.scheduler.ledger.queues import deletion, message_of, ringing
from edgepool.scheduler.ledger.script import Trip, apply, key, pairs, read
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.planning.fleet import Slot


def join(link: Link, slot: Slot, vitals: Mapping[str, Any] | None = None) -> None:
    now, own = float(read(link)[0]), key(link, "slot", slot.id)
    apply(
        link,
        ("HSET", own, "record", slot.to_json(), "joined", now, "vitals", json.dumps(vitals or {})),
        ("ZADD", key(link, "slots"), now + LEASE_SECONDS, slot.id),
        *_announcing(link, slot.id),
    )
    forget_absences(link, slot.worker, slot.kind)


def drain(link: Link, slot: str) -> None:
    own = key(link, "slot", slot)
    marking = "HSET", own, "draining", 1
    apply(link, marking, *_announcing(link, slot), only_if=[(1, ("EXISTS", own))])


def drain_worker(link: Link, name: str) -> bool:
    """A worker that is absent is forgotten. False if none has the name."""
    slots = [slot.id for slot in read_fleet(link).slots if slot.worker == name]
    for slot in slots:
        drain(link, slot)
    for slot, lease, absence in read_lapsed(link):
        if absence.worker == name:
            remove(link, slot, lease)
    return bool(forget_absences(link, name) or slots)


def remove(link: Link, slot: str, lease: str | None = None) -> None:
    """Gives back a slot's tasks and deletes it. With the `lease` that lapsed, it counts as lost.

    Its lease goes last, so if this stops half-way, another member of the pool starts again.
    """
    own, leases = key(link, "slot", slot), key(link, "slots")
    now, flat = read(link, ("HGETALL", own))
    fields = pairs(flat)
    closing: list[Command] = [("DEL", own), ("ZADD", leases, "XX", 0, slot)]
    for queue in json.loads(fields.get("queues", "[]")):
        closing.append(("SREM", key(link, "queue", queue, "subscribers"), slot))
    if lease and (absence := loss(fields, float(lease), float(now))):
        closing += noting(link, absence)
    if not apply(link, *closing, only_if=[(lease, ("ZSCORE", leases, slot))] if lease else []):
        return
    sent = "ZRANGE", key(link, "queue", slot, "sent"), 0, -1
    _, tickets, entries = read(link, ("HKEYS", f"{own}:tasks"), sent)
    trip = Trip(link)
    for ticket in tickets:
        trip.call("release", slot, ticket)
    for entry in entries:  # The claim of a slot that is gone makes the task ready again.
        trip.call("claim", slot, "", *message_of(entry.decode(), slot), 0, 0)
    ending = ("DEL", f"{own}:recent"), ("ZREM", leases, slot), revising(link)
    apply(trip, deletion(link, slot), *ending, only_if=[(0, ("EXISTS", own))])
    trip.send()


def report_fetched(link: Link, slot: str, nbytes: int) -> None:
    """How much of a model has come. 0 says that the transfer is over."""
    own = key(link, "slot", slot)
    apply(link, ("HSET", own, "fetched", nbytes), only_if=[(1, ("EXISTS", own))])


def revising(link: Link) -> Command:
    return "HSET", key(link, "pool"), "revision", secrets.token_hex(8)


def _announcing(link: Link, slot: str) -> list[Command]:
    return [revising(link), *ringing(link, slot)]
