"""Rates and shares of time, from the tasks that a slot finished last. Pure functions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from edgepool.ops.immutable import immutable

_PERIOD_SECONDS = 15
_FEWEST_TASKS = 8
"""Where tasks are long, the period grows to hold this many."""
_PAUSE_SECONDS = 2
_OVERDUE = 3


class FinishedTask(NamedTuple):
    """`rows` is divided by the job's number of stages. `computing` is in seconds."""

    job: str
    start: float
    end: float
    rows: float
    computing: float


class CurrentTask(NamedTuple):
    job: str
    start: float
    rows: float


@immutable
class Period:
    """A stretch of a slot's time. It holds whole tasks, so rates do not depend on their size."""

    start: float
    end: float
    tasks: Sequence[FinishedTask]

    def rate(self) -> float:
        return _over(sum(task.rows for task in self.tasks), self.end - self.start)

    def rate_of(self, job: str, started: float) -> float:
        """For one job, leaving out the time before it `started`."""
        own = [task for task in self.tasks if task.job == job]
        start = max(self.start, min([started, *(task.start for task in own)]))
        return _over(sum(task.rows for task in own), self.end - start)

    def shares(self) -> dict[str, float]:
        """Transferring is all of a task but its computing. Waiting is the time between tasks."""
        seconds = self.end - self.start
        busy = min(_over(sum(task.end - task.start for task in self.tasks), seconds), 1)
        computing = min(_over(sum(task.computing for task in self.tasks), seconds), busy)
        return {"computing": computing, "transferring": busy - computing, "waiting": 1 - busy}


def recent_period(
    finished: Sequence[FinishedTask], current: CurrentTask | None, now: float
) -> Period | None:
    """The slot's latest unbroken run of tasks. None until the first of them has finished."""
    tasks = _latest_run(finished)
    if not tasks or _is_pause(tasks, current.start if current else now):
        return None if current else Period(now, now, ())
    last, end = tasks[-1], now
    if current:  # An unfinished task adds no rows, so its time counts only once it is overdue.
        expected = (last.end - last.start) * max(_over(current.rows, last.rows), 1)
        end = max(current.start, now - _OVERDUE * expected if current.job == last.job else 0)
    if len(tasks) == 1:
        return Period(last.start, end, tasks)
    # The oldest task only marks the start, since it may have fetched the model and compiled.
    return Period(tasks[0].end, end, tasks[1:])


def _latest_run(finished: Sequence[FinishedTask]) -> list[FinishedTask]:
    run = list(finished[-1:])
    for task in reversed(finished[:-1]):
        longest_gap = _PERIOD_SECONDS if task.job == run[-1].job else _PAUSE_SECONDS
        is_enough = len(run) > _FEWEST_TASKS and run[0].end - task.end > _PERIOD_SECONDS
        if is_enough or run[-1].start - task.end > longest_gap:
            break
        run.append(task)
    return run[::-1]


def _is_pause(run: Sequence[FinishedTask], until: float) -> bool:
    """Whether the slot was idle after its last task for much longer than between the others."""
    gaps = (after.start - before.end for before, after in itertools.pairwise(run))
    return until - run[-1].end > max(_PAUSE_SECONDS, 2 * max(gaps, default=0))


def _over(amount: float, whole: float) -> float:
    return amount / whole if whole > 0 else 0
