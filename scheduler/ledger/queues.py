"""The ledger's side of Celery's queues: what waits to be sent, and what has been."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from edgepool.ops.immutable import immutable
from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.ledger.script import Trip, apply, key, pairs, read
from edgepool.scheduler.planning.capability import Capability
from edgepool.scheduler.planning.stragglers import Running
from edgepool.scheduler.planning.turns import (
    LEVELS,
    Head,
    Message,
    QueueState,
    QueueWindow,
    leaves_work,
)

SEPARATOR = "#"
"""Between a queue's name and its level, in the name of Celery's list."""
_LISTED = 8
_PARTS = "line", "sent", "window", "running", "subscribers", "bell"


def celery_name(queue: str) -> str:
    """Without the pool's prefix."""
    return f"queue:{queue}"


def message_of(entry: str, queue: str) -> Message:
    job, stage, batch, priority = entry.split()
    return Message(job, int(stage), batch, queue, priority)


def ringing(link: Link, queue: str) -> list[Command]:
    """Commands that wake one of the slots that send to the queue."""
    bell = key(link, "queue", queue, "bell")
    return [("DEL", bell), ("RPUSH", bell, 1)]


def _lists(link: Link, queue: str) -> list[str]:
    """The lists in which Celery keeps a queue's messages, one for each level."""
    own = key(link, "queue", queue)
    return [own, *(f"{own}{SEPARATOR}{level}" for level in range(1, LEVELS))]


def deletion(link: Link, queue: str) -> Command:
    return "DEL", *_lists(link, queue), *(key(link, "queue", queue, part) for part in _PARTS)


def first_level(link: Link, queue: str) -> int:
    """The first level that has a message, or `LEVELS` if none has."""
    _, *are_there = read(link, *(("EXISTS", name) for name in _lists(link, queue)))
    return [*are_there, 1].index(1)


def read_capabilities(link: Link) -> list[Capability]:
    records = link.command("ZRANGE", key(link, "queues"), 0, -1)
    return [Capability.from_json(record.decode()) for record in records]


def subscribe(link: Link, slot: str, queues: Collection[str], before: Iterable[str]) -> None:
    own = key(link, "slot", slot)
    changes: list[Command] = [("HSET", own, "queues", json.dumps(list(queues)))]
    changes += [("SREM", key(link, "queue", x, "subscribers"), slot) for x in before]
    changes += [("SADD", key(link, "queue", x, "subscribers"), slot) for x in queues]
    apply(link, *changes, only_if=[(1, ("EXISTS", own))])


@immutable
class View:
    """What a slot sees when it looks at some queues. `priorities` are those in recent use.

    `joined` is None while the ledger does not know the slot, or drains it.
    """

    now: float
    revision: bytes | None
    joined: bytes | None
    tickets: list[str]
    priorities: list[int]
    queues: list[QueueState]


def look(link: Link, slot: str, queues: Sequence[str]) -> View:
    """It reads only the front of each list, so its cost does not grow with the jobs or slots."""
    return _view(queues, read(link, *_looking(link, slot, queues)))


def wait_for_bell(
    link: Link, slot: str, queues: Iterable[str], seconds: float, likely: str
) -> tuple[str | None, View | None]:
    """The queue whose bell was rung, if any. A view of it comes if it is the `likely` one."""
    trip, bells = Trip(link), {key(link, "queue", queue, "bell"): queue for queue in queues}
    trip.command("BLPOP", *bells, f"{max(seconds, 0.01):.3f}")
    read(trip, *_looking(link, slot, [likely]))
    popped, seen = trip.send()
    rung = bells[popped[0].decode()] if popped else None
    return rung, _view([likely], seen) if rung == likely else None


def _looking(link: Link, slot: str, queues: Sequence[str]) -> list[Command]:
    own = key(link, "slot", slot)
    commands: list[Command] = [
        ("HGET", key(link, "pool"), "revision"),
        ("HMGET", own, "joined", "draining"),
        ("HKEYS", f"{own}:tasks"),
        ("ZRANGE", key(link, "priorities"), 0, -1),
    ]
    for queue in queues:
        name = key(link, "queue", queue)
        commands.append(("line", queue, _LISTED))
        commands += [("HGETALL", f"{name}:window"), ("SCARD", f"{name}:subscribers")]
        commands.append(("ZRANGE", f"{name}:sent", 0, _LISTED - 1, "WITHSCORES"))
    return commands


def _view(queues: Sequence[str], reply: Sequence[Any]) -> View:
    now, revision, (joined, draining), tickets, priorities, *rest = reply
    states = map(_state, queues, rest[::4], rest[1::4], rest[2::4], rest[3::4])
    held, recent = [x.decode() for x in tickets], list(map(int, priorities))
    return View(float(now), revision, None if draining else joined, held, recent, list(states))


def _state(
    queue: str, line: Sequence[Any], window: Sequence[bytes], subscribers: int, sent: Any
) -> QueueState:
    def by_priority(kind: str) -> dict[int, float]:
        found = ((*name.partition(" "), x) for name, x in pairs(window).items())
        return {int(priority): float(x) for name, _, priority, x in found if name == kind}

    heads = [
        Head(job.decode(), int(stage), float(turn), int(priority or 0), float(cost or 0), ready)
        for job, stage, turn, priority, cost, ready in line
    ]
    oldest = {message_of(entry, queue): float(time) for entry, time in pairs(sent).items()}
    return QueueState(
        queue, heads, subscribers, by_priority("sent"), by_priority("delivered"), oldest
    )


def take(
    link: Link, state: QueueState, window: QueueWindow, turns: Sequence[Head]
) -> list[Message]:
    """Marks a task of each turn as sent, as far as other senders have left room for that."""
    trip, queue = Trip(link), state.name
    for head in turns:
        trip.call("take", queue, window.most, head.job, head.stage, head.cost)
    sizing = "HSET", key(link, "queue", queue, "window"), "size", window.least
    apply(trip, sizing, *(ringing(link, queue) if leaves_work(state, window, turns) else ()))
    return [
        Message(head.job, head.stage, batch.decode(), queue, str(head.priority))
        for head, batch in zip(turns, trip.send(), strict=False)
        if batch
    ]


def mark_sent_again(link: Link, messages: Iterable[Message], now: float) -> None:
    commands = [
        ("ZADD", key(link, "queue", queue, "sent"), "XX", now, f"{job} {stage} {batch} {priority}")
        for job, stage, batch, queue, priority in messages
    ]
    apply(link, *commands)


def read_running(link: Link, queues: Sequence[str]) -> list[Running]:
    """The tasks that are due first and last, of the jobs that have all their rows."""
    commands = [
        ("ZRANGE", key(link, "queue", queue, "running"), *end, "WITHSCORES")
        for queue in queues
        for end in ((0, _LISTED - 1), (-_LISTED, -1))
    ]
    found = {x: due for flat in read(link, *commands)[1:] for x, due in pairs(flat).items()}
    tasks = [
        Running(job, int(stage), batch, int(count), float(pace), float(due))
        for (job, stage, batch, count, pace), due in ((x.split(), t) for x, t in found.items())
    ]
    jobs = list({task.job for task in tasks})
    asked = [("HMGET", key(link, "job", job), "sealed", "state") for job in jobs]
    states = dict(zip(jobs, link.exchange(asked) if jobs else (), strict=True))
    return [task for task in tasks if states[task.job] == [b"1", b"running"]]
