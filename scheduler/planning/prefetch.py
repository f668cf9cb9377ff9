"""When a slot should ask for its next task. Pure functions.

It asks just early enough for the batch to be there when the cores are free. So a slot behind a slow
link has several on the way, and no slot sits on work that another could be doing.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

MOST_IN_HAND = 8
_MOST_AHEAD = 6
_LEAD_MARGIN = 2
_LEAST_LEAD_SECONDS = 0.02


@dataclass
class InHand:
    """A task that a slot has received. `seconds` is how long it should compute, if known."""

    seconds: float = math.inf
    nbytes: int = 0
    started: float | None = None
    is_computed: bool = False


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
