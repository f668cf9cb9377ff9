"""Sends a job's rows to the pool."""

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.admission import JobPlan
from edgepool.scheduler.client.download import row_numbers
from edgepool.scheduler.client.request import BatchSource
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.store import pack_batch
from edgepool.scheduler.planning.task_size import TASKS_PER_SLOT


class Upload:
    """Without a `window` it sends every row. With one, it keeps only that many in the pool.

    `sent` counts batches, and `in_pool` the rows within the window that are not back.
    """

    def __init__(
        self, source: BatchSource, plan: JobPlan, skip: Array | None, volatile: bool = False
    ) -> None:
        self.plan = plan
        self.unsent = source.count - (0 if skip is None else int(np.count_nonzero(skip)))
        self.sent = self.in_pool = 0
        self.slots = 1
        self.pace: float | None = None
        self.window: int | None = None
        self._batches = source.batches(self._rows, skip)
        self._next: Batch | None = None
        self._volatile = volatile
        self._first_rows: set[int] = set()
        """One row of each batch in the pool. A batch may come back in parts."""

    def fit_window(self, slots: int, pace: float | None, free_bytes: float) -> None:
        """Enough rows to keep the slots busy, as far as Redis has room for them."""
        sizing = self.plan.sizing
        self.slots, self.pace = max(slots, 1), pace
        self.window = sizing.window(self.slots, free_bytes + self.in_pool * sizing.row_bytes)

    def top_up(self, link: Link, job: str) -> None:
        """If this raises, the next call sends the same batch again."""
        while self.unsent and self._has_room():
            batch = self._next = next(self._batches) if self._next is None else self._next
            number, pieces = self.sent + 1, pack_batch(batch)
            if not jobs.add_batch(link, job, number, len(batch), pieces, self._volatile):
                return
            rows = row_numbers(batch)
            self._next, self.sent = None, number
            self.unsent -= len(rows)
            if self.window:
                self._first_rows.update(rows[:1])
                self.in_pool += len(rows)

    def came_back(self, batch: Batch) -> None:
        rows = row_numbers(batch)
        self._first_rows.difference_update(rows)
        self.in_pool = max(self.in_pool - len(rows), 0)

    def _has_room(self) -> bool:
        if not (self.window and self.in_pool):
            return True
        is_few = len(self._first_rows) < TASKS_PER_SLOT * self.slots
        return is_few and self.in_pool + self._rows() <= self.window

    def _rows(self) -> int:
        return self.plan.sizing.rows(self.unsent + self.in_pool, self.slots, self.pace, self.window)
