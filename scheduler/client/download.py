"""Reads a job's results from the pool."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.trace import TraceFile
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.status import Status, read_status
from edgepool.scheduler.ledger.store import blob_pieces, next_results, unpack_batch

T = TypeVar("T")
LOOK_SECONDS = 0.5
"""How often a client that waits for results looks at the job's state."""
_TRACE_SECONDS = 2


class Download:
    """With `consumes`, a batch leaves the pool when the next is asked for."""

    def __init__(
        self, link: Link, job: str, trace: TraceFile | None, patience: float, consumes: bool
    ) -> None:
        self.link, self.job = link, job
        self._trace, self._patience, self._consumes = trace, patience, consumes
        self._cursor = b"0"

    def batches(self, wait: float) -> Iterator[Batch]:
        """Those that have come since the last call. It waits a while for the first."""
        while results := self.patiently(next_results, self.link, self.job, self._cursor, wait):
            for result in results:
                if result.blob:
                    yield unpack_batch(self.blob(result.blob))
                elif self._trace:
                    self._trace.write(*result.trace)
                if self._consumes:
                    self.patiently(jobs.acknowledge, self.link, self.job, result.id)
                else:
                    self._cursor = result.id
            if wait:
                return

    def blob(self, name: str) -> list[bytes]:
        if not (pieces := self.patiently(blob_pieces, self.link, self.job, name)):
            raise JobGone(f"Redis lost results of the job {self.job}. Submit it again.")
        return pieces

    def status(self) -> Status:
        return self.patiently(read_status, self.link, self.job)

    def finish(self) -> Status:
        """Once every row is back: reads the traces that follow the last results."""
        deadline = time.monotonic() + _TRACE_SECONDS
        while True:
            status = self.status()
            if self._trace:
                list(self.batches(wait=0))
            is_due = self._trace and status.traces_due > 0 and status.ended_ago < _TRACE_SECONDS
            if not is_due or time.monotonic() > deadline:
                return status
            time.sleep(0.005)

    def patiently(self, action: Callable[..., T], *arguments: Any) -> T:
        return patiently(lambda: action(*arguments), self._patience)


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
