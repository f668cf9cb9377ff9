"""Sends a run's rows to the pool: enough to keep every slot busy, and no more."""

import numpy as np

from edgepool.jobs.admission import JobPlan
from edgepool.jobs.work import Work
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.store import pack_batch
from edgepool.scheduler.planning.task_size import TASKS_PER_SLOT

_UNTIMED_TASKS_PER_SLOT = 32


class Feed:
    """`in_pool` counts the rows that were sent and are not back."""

    def __init__(self, work: Work, plan: JobPlan, done: Array, volatile: bool) -> None:
        self.plan = plan
        self.unsent = len(done) - int(np.count_nonzero(done))
        self.in_pool = 0
        self._slots, self._most_rows = 1, 1
        self._pace: float | None = None
        self._batches = work.source.batches(self._rows, done.copy())
        self._next: Batch | None = None
        self._sent, self._fleeting = 0, volatile
        self._first_rows: set[int] = set()
        """One row of each batch in the pool. A batch may come back in parts."""

    @property
    def is_timed(self) -> bool:
        return self._pace is not None

    def observe(self, slots: int, pace: float | None, free_bytes: float) -> None:
        sizing = self.plan.sizing
        self._slots, self._pace = max(slots, 1), pace
        self._most_rows = sizing.window(self._slots, free_bytes + self.in_pool * sizing.row_bytes)

    def top_up(self, link: Link, job: str) -> None:
        """If this raises, the next call sends the same batch again."""
        while self.unsent and self._has_room():
            if self._next is None:
                self._next = next(self._batches)
            batch = self._next
            add = "add", job, self._sent + 1, len(batch)
            if not link.call(*add, upload=pack_batch(batch), volatile=self._fleeting):
                return
            rows = row_numbers(batch)
            self._next, self._sent = None, self._sent + 1
            self._first_rows.update(rows[:1])
            self.unsent -= len(rows)
            self.in_pool += len(rows)

    def came_back(self, batch: Batch) -> None:
        rows = row_numbers(batch)
        self._first_rows.difference_update(rows)
        self.in_pool = max(self.in_pool - len(rows), 0)

    def _has_room(self) -> bool:
        is_few = len(self._first_rows) < TASKS_PER_SLOT * self._slots
        return not self.in_pool or (is_few and self.in_pool + self._rows() <= self._most_rows)

    def _rows(self) -> int:
        left, most = self.unsent + self.in_pool, self._most_rows / (2 * self._slots)
        if not self.is_timed:  # The estimate may be far out, so no slot gets much on its word.
            most = min(most, left / (_UNTIMED_TASKS_PER_SLOT * self._slots))
        return self.plan.sizing.rows(left, self._slots, self._pace, max(most, 1))


def mark_new(done: Array, batch: Batch) -> bool:
    """Marks a batch's rows as done, and says whether any was not.

    Redis, back from an older state, may hand out a batch or its halves a second time.
    """
    rows = row_numbers(batch)
    is_new = not done[rows].all()
    done[rows] = True
    return is_new


def row_numbers(batch: Batch) -> list[int]:
    return [*batch.rows.tolist(), *batch.failures]
