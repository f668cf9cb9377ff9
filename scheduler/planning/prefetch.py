"""When a slot should ask for its next task. Pure functions.

It asks just early enough for the batch to be there when the cores are free. So a slot behind a slow
link has several on the way, and no slot sits on work that another could be doing.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from edgepool.scheduler.planning.fleet import Fleet

MOST_IN_HAND = 16
_MOST_AHEAD = 8
_LEAD_MARGIN = 2
_LEAST_LEAD_SECONDS = 0.02
_SLOW_LEAD_SECONDS = 0.1
_SLOW_BYTES_A_SECOND = 1e7


@dataclass
class InHand:
    """A task that a slot has received. `seconds` is how long it should compute, if known."""

    seconds: float = math.inf
    nbytes: int = 0
    started: float | None = None
    is_computed: bool = False


def guessed_seconds(last_seconds: float, lead: float, is_busy_pool: bool) -> float:
    """For a task of a stage that the slot has not timed, by its last task of any.

    A guess that is too short has it hoard long tasks. That is risked while no slot lacks work, and
    for about three tasks on a slow link.
    """
    if is_busy_pool:
        return last_seconds
    return max(last_seconds, lead) if lead > _SLOW_LEAD_SECONDS else math.inf


def backlog(tasks: Collection[InHand], now: float) -> float:
    """The seconds of computing that are left."""
    return sum(
        max(task.seconds - (0 if task.started is None else now - task.started), 0)
        for task in tasks
        if not task.is_computed
    )


def seconds_to_next(
    tasks: Collection[InHand], now: float, lead: float, room: float, at_once: int = 1
) -> float:
    """How long to wait before asking. It is infinite until something else changes.

    `lead` is how long a batch takes to come, and `room` the bytes that batches may take meanwhile.
    A slot that computes several tasks `at_once` keeps that many, once it knows how long they take.
    """
    ahead = [task for task in tasks if not task.is_computed]
    if len(tasks) >= MOST_IN_HAND or len(ahead) >= _MOST_AHEAD:
        return math.inf
    if not ahead:
        return 0
    if sum(task.nbytes for task in tasks) > room:
        return math.inf
    spare = sum(sorted(task.seconds for task in ahead)[: at_once - 1])
    wait = backlog(ahead, now) - _LEAD_MARGIN * lead - _LEAST_LEAD_SECONDS
    return max(wait - spare, 0) if math.isfinite(wait) else math.inf


def fetched_ahead(fleet: Fleet, job: str) -> int:
    """How many of a job's tasks the slots hold beside their first, or soon will over slow links."""
    count = 0
    for slot in fleet.open:
        activity = fleet.activity[slot.id]
        held = activity["held"] - 1 if activity.get("job") == job else 0
        count += max(held, _MOST_AHEAD // 2 if slot.link < _SLOW_BYTES_A_SECOND else 0)
    return count
