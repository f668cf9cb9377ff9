"""What becomes of a task that crashed, raised or hung. Pure functions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from edgepool.ops.immutable import immutable
from edgepool.scheduler.planning.fleet import Slot

HOPELESS = 16
"""This many rows that each fail a stage, before any passes it, fail the job."""
MOST_DOUBTS = 3
"""A slot is taken out when this many of its failed tasks in a row have passed elsewhere."""
_STRIKES = 2


@immutable
class Task:
    """One stage on `count` rows of a blob, from the position `first`.

    `suspect` names the slots that it failed on, and `strikes` how often it did so as one row. With
    a `verdict`, that row is to fail for that reason. `outgrew` is the largest board's memory and
    the largest budget that it ran out of.
    """

    stage: int
    blob: str
    first: int
    count: int
    strikes: int = 0
    verdict: str | None = None
    suspect: str = ""
    outgrew: tuple[int, int] | None = None

    @property
    def suspects(self) -> list[str]:
        return self.suspect.split()


class Failure(NamedTuple):
    """`killed` is by SIGKILL, and `memory` a failed allocation."""

    kind: Literal["raised", "memory", "killed", "crashed", "hung", "device", "unsupported"]
    cause: str

    @property
    def lacked_memory(self) -> bool:
        return self.kind in ("memory", "killed")

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("killed", "crashed", "hung")

    @property
    def is_the_slots(self) -> bool:
        return self.kind in ("device", "unsupported")


class Sentence(NamedTuple):
    """The tasks that take a failed one's place, and the slot that they must go to, if any."""

    parts: list[Task]
    target: Slot | None = None


def sentence(
    task: Task, failure: Failure, slot: Slot, was_sound: bool, able: Sequence[Slot]
) -> Sentence:
    """`able` are the slots that run the task's stage, the most suitable first.

    A failure tells against the rows only if the slot `was_sound`, having finished its last task, or
    if no slot is left to try. Otherwise the task moves on whole. A row fails only once it has
    failed twice alone, and one that lacked memory only once no larger board is left to try.
    """
    task = replace(task, suspect=" ".join(dict.fromkeys([*task.suspects, slot.id])))
    untried = [other for other in able if other.id not in task.suspects]
    is_telling = was_sound or not untried
    if task.count > 1 and is_telling:
        half, cleared = task.count // 2, replace(task, suspect="")
        second = replace(cleared, first=task.first + half, count=task.count - half)
        return Sentence([replace(cleared, count=half), second])
    if task.count > 1:
        return Sentence([task], untried[0])
    task = replace(task, strikes=task.strikes + 1)
    if failure.lacked_memory:
        (board, budget), most = _size(slot), task.outgrew or (0, 0)
        task = replace(task, outgrew=(max(board, most[0]), max(budget, most[1])))
    larger = [other for other in able if _is_larger(other, task)]
    may_fit = failure.lacked_memory and larger
    if task.verdict or (task.strikes >= _STRIKES and is_telling and not may_fit):
        return Sentence([replace(task, verdict=task.verdict or failure.cause)])
    return Sentence([task], next(iter(larger or untried), None))


def _size(slot: Slot) -> tuple[int, int]:
    return slot.board.get("total_memory") or 0, slot.memory


def _is_larger(slot: Slot, task: Task) -> bool:
    if task.outgrew is None:
        return False
    return any(has > had for has, had in zip(_size(slot), task.outgrew, strict=True))
