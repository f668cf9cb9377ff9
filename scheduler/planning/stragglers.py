"""Which task an idle slot should run a second time, near a job's end. Pure functions."""

from collections.abc import Callable, Iterable

from edgepool.ops.immutable import immutable

_MARGIN = 1.25
_LEAST_GAIN_SECONDS = 0.05
_OVERDUE_TASKS = 2
_OVERDUE_SECONDS = 1


@immutable
class Running:
    """A task that one slot holds. That slot expects `pace` seconds a row, or 0 if it cannot say."""

    job: str
    stage: int
    batch: str
    count: int
    pace: float
    due: float


def straggler(
    tasks: Iterable[Running],
    pace: Callable[[tuple[str, int]], float | None],
    lead: float,
    now: float,
) -> Running | None:
    """The one that this slot would finish sooner by the most, or that is longest overdue.

    `pace` gives the slot's seconds a row for a job and stage, and `lead` its time to fetch a batch.
    """

    def gain(task: Running) -> float:
        if (mine := pace((task.job, task.stage))) is None:
            return 0
        sooner = task.due - now - _MARGIN * (lead + mine * task.count) - _LEAST_GAIN_SECONDS
        allowed = _OVERDUE_TASKS * (lead + max(mine, task.pace) * task.count) + _OVERDUE_SECONDS
        return max(sooner, now - task.due - allowed)

    return max((task for task in tasks if gain(task) > 0), key=gain, default=None)
