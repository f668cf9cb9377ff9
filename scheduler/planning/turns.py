"""What to send to a queue next, by priority and fairness, and what to send again. Pure functions.

A queue holds only a short window of messages, so priorities and new jobs take effect soon.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from edgepool.ops.immutable import immutable

LEVELS = 10
"""How many priorities Celery's Redis transport can keep apart."""
FIRST_COST = 0.1
"""The seconds that a job is charged for a task, until one of its tasks has been timed."""
LOST_SECONDS = 2

_TRIPS_A_REFILL = 6
_REFILL_SECONDS = 0.005
_LARGEST_SHARE = 6


class Message(NamedTuple):
    """A task on its way. One with no `queue` is a second copy of a straggler."""

    job: str
    stage: int
    batch: str
    queue: str = ""
    priority: str = "0"


class Head(NamedTuple):
    """A stage in a queue's line, with `ready` tasks to send.

    Its `turn` grows by `cost` with each, which is the seconds that the job's tasks take.
    """

    job: str
    stage: int
    turn: float
    priority: int
    cost: float
    ready: int


@immutable
class QueueState:
    """The front of a queue's line, and its messages that no slot has claimed.

    For each priority, `sent` counts those messages, and `delivered` is when the last one to be
    claimed had been sent. `oldest` has the first few, with when they were sent.
    """

    name: str
    heads: Sequence[Head]
    subscribers: int
    sent: Mapping[int, float]
    delivered: Mapping[int, float]
    oldest: Mapping[Message, float]


def window_share(round_trip: float, task_seconds: float) -> int:
    """The messages that one slot finishes in the time that it takes to replace one."""
    refill = _TRIPS_A_REFILL * round_trip + _REFILL_SECONDS
    return max(1, math.ceil(min(refill / max(task_seconds, 1e-6), _LARGEST_SHARE)))


class QueueWindow(NamedTuple):
    """Once fewer than `least` messages of a priority wait in a queue, it is filled up to `most`."""

    least: int
    most: int


def window(queue: QueueState, share: int) -> QueueWindow:
    """Quick tasks are sent several at a time, since each visit to a queue costs as much as one."""
    least = max(queue.subscribers, 1) * share + 1
    return QueueWindow(least, least + share - 1)


def next_turns(queue: QueueState, share: int) -> list[Head]:
    """Whose tasks to send now. Only the highest priority is served, and equals get equal time.

    One sender takes about its own share, so a slot on a slow link does not hold up the others.
    """
    if not queue.heads:
        return []
    top = max(head.priority for head in queue.heads)
    room = min(window(queue, share).most - queue.sent.get(top, 0), share + 1)
    waiting = [head for head in queue.heads if head.priority == top]
    chosen: list[Head] = []
    while waiting and len(chosen) < room:
        chosen.append(head := min(waiting, key=lambda head: head.turn))
        waiting.remove(head)
        if head.ready > 1:
            waiting.append(head._replace(turn=head.turn + head.cost, ready=head.ready - 1))
    return chosen


def leaves_work(queue: QueueState, size: QueueWindow, turns: Sequence[Head]) -> bool:
    """Whether another sender should go on filling the window after these turns."""
    sent = queue.sent.get(turns[0].priority, 0) + len(turns)
    return sent < size.least and sum(head.ready for head in queue.heads) > len(turns)


def level(priority: int, in_use: Iterable[int]) -> int:
    """Celery's priority, in which 0 goes first. It orders the messages of different queues."""
    return min(sum(other > priority for other in in_use), LEVELS - 1)


def lost_messages(
    queue: QueueState, now: float, in_use: Sequence[int], first_level: Callable[[], int]
) -> list[Message]:
    """Those that later ones overtook, or that are not where Celery would keep them.

    `first_level` looks up the first level at which the queue has any message.
    """

    def is_lost(message: Message, sent_at: float) -> bool:
        if abs(now - sent_at) <= LOST_SECONDS:
            return False
        priority = int(message.priority)
        is_overtaken = queue.delivered.get(priority, 0) - sent_at > LOST_SECONDS
        return is_overtaken or first_level() > level(priority, in_use)

    return [x for x, sent_at in queue.oldest.items() if not sent_at or is_lost(x, sent_at)]
