"""Reads a job's rows and sends them to the pool."""

import collections
import math
import time

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.scheduler.client.admission import JobPlan
from edgepool.scheduler.client.download import row_numbers
from edgepool.scheduler.client.request import BatchSource
from edgepool.scheduler.client.uplink import TRIP_BYTES, Uplink
from edgepool.scheduler.ledger import trips
from edgepool.scheduler.ledger.store import pack_batch
from edgepool.scheduler.ledger.trips import Packed, PoolState, Turn
from edgepool.scheduler.planning.prefetch import fetched_ahead
from edgepool.scheduler.planning.task_size import TASK_SECONDS, TASKS_PER_SLOT, tasks_per_slot

_GATHERING_SECONDS = 0.01
_SENDING_SECONDS = 0.1
_TRIP_BATCHES = 256
_TRAVELLING_BATCHES = 4, 80
"""How many more batches a far client keeps out, if they are tiny and if each fills a trip."""
_TRIPS_A_TURNOVER = 8
"""The round trips from a task's end until the next batch is in the pool, with a wide margin."""


class Upload:
    """It sends every row, unless `fit_window` has it keep only so many in the pool.

    `send` runs on a thread of its own. Each count is changed by one thread at a time.
    """

    def __init__(
        self, uplink: Uplink, job: str, source: BatchSource, plan: JobPlan, skip: Array | None
    ) -> None:
        self.uplink, self.plan, self._job = uplink, plan, job
        self._total = source.count - (0 if skip is None else int(np.count_nonzero(skip)))
        self.unread = self._total
        self.slots, self._prefetched = 1, 0
        self.arrived = self.back = self._numbered = 0
        self._pace: float | None = None
        self._window: int | None = None
        self._is_volatile = False
        self._batches = source.batches(self._rows, skip)
        self._row_bytes = max(source.row_bytes, 1)
        self._speed = 0.0 if uplink.is_far else math.inf
        """The bytes a second that arrived while the latest large trip was under way."""
        self._arrived_bytes = 0
        self._first_rows: set[int] = set()
        """One row of each batch that is not back. A batch may come back in parts."""
        self._returns: collections.deque[float] = collections.deque()
        """When the latest batches came back."""

    @property
    def in_pool(self) -> int:
        """The rows that the pool has taken and not given back."""
        return self.arrived - self.back

    @property
    def is_all_back(self) -> bool:
        return self.back >= self._total

    @property
    def batches_out(self) -> int:
        return len(self._first_rows)

    def fit_window(self, pool: PoolState, pace: float | None) -> None:
        """Enough rows to keep the slots busy, as far as Redis has room for them."""
        sizing = self.plan.sizing
        self.slots, self._pace = max(self.plan.slot_count(pool.fleet.open), 1), pace
        self._window = sizing.window(self.slots, pool.free_bytes + self.in_pool * sizing.row_bytes)
        self._is_volatile = pool.is_persistent
        self._prefetched = fetched_ahead(pool.fleet, self._job)
        self.uplink.background.notify()

    def send(self, keep_seconds: int | None = None) -> None:
        """Returns when the pool has taken every row, and knows that no more will come."""
        self._dispatch(keep_seconds)
        while self.unread:
            self._dispatch(keep_seconds)

    def came_back(self, batch: Batch) -> None:
        rows, now = row_numbers(batch), time.monotonic()
        self._first_rows.difference_update(rows)
        self.back += len(rows)
        self._returns.append(now)
        while self._returns[0] < now - _TRIPS_A_TURNOVER * self.uplink.link.round_trip:
            self._returns.popleft()
        self.uplink.background.notify()

    def _dispatch(self, keep_seconds: int | None) -> None:
        """Reads the batches for one trip, and starts it."""
        unread, first = self.unread, self._numbered + 1
        group, nbytes = self._gather()
        rows, is_last = unread - self.unread, not self.unread
        self._numbered += len(group)

        def trip(turn: Turn) -> None:
            link, start, before = self.uplink.link, time.monotonic(), self._arrived_bytes
            ending = is_last, keep_seconds
            trips.add_batches(link, self._job, first, group, self._is_volatile, *ending, turn)
            self.arrived += rows
            self._arrived_bytes += nbytes
            if nbytes >= TRIP_BYTES / 2:
                self._speed = (self._arrived_bytes - before) / (time.monotonic() - start)

        self.uplink.send(trip, is_last)

    def _gather(self) -> tuple[list[Packed], int]:
        """While a trip is under way, small batches wait for it or for enough others."""
        group: list[Packed] = []
        nbytes, deadline = 0, math.inf
        enough = TRIP_BYTES / 2
        # Trips run one a round trip, and a full link's queues make that longer.
        if self.uplink.is_far:
            enough = max(enough, self._speed * _TRIPS_A_TURNOVER * self.uplink.link.round_trip)

        def is_idle() -> bool:
            return not self.uplink.under_way() and bool(group)

        while self.unread and nbytes < enough and len(group) < _TRIP_BATCHES:
            self.uplink.background.wait_for(lambda: is_idle() or self._has_room(bool(group)))
            if is_idle() and (time.monotonic() > deadline or not self._has_room(True)):
                break
            deadline = min(deadline, time.monotonic() + _GATHERING_SECONDS)
            batch = self.uplink.background.before_the_end(self._batches.__next__)
            rows, pieces = row_numbers(batch), pack_batch(batch)
            self.unread -= len(rows)
            if self._window:
                self._first_rows.update(rows[:1])
            group.append((len(batch), pieces))
            nbytes += sum(map(len, pieces))
        return group, nbytes

    def _has_room(self, is_gathering: bool) -> bool:
        """Beside the slots' own batches, a long link holds those on their way in and out.

        A group of tiny batches is not begun until there is room for several.
        """
        if not (self._window and (out := self._total - self.unread - self.back) > 0):
            return True
        rows = self._rows()
        each = tasks_per_slot(self._pace and self._pace * rows)
        most = (each if is_gathering else (each + TASKS_PER_SLOT) // 2) * self.slots
        most += self._prefetched
        if self.uplink.is_far:
            travelling = np.interp(rows * self._row_bytes, (0, TRIP_BYTES), _TRAVELLING_BATCHES)
            most += len(self._returns) + int(travelling)
        return self.batches_out < most and out + rows <= self._window

    def _rows(self) -> int:
        """A batch that took long to send would leave the slots idle at a job's start and end."""
        left = self._total - self.back if self._window else self.unread
        most_bytes = max(self._speed * _SENDING_SECONDS, TRIP_BYTES)
        on_the_link = TASK_SECONDS * self._row_bytes / most_bytes
        paces = self._pace, on_the_link or self._pace
        return min(self.plan.sizing.rows(left, self.slots, pace, self._window) for pace in paces)
