"""A submitted job, from any process that knows its id."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from edgepool.jobs.feed import mark_new
from edgepool.jobs.results import ResultForm, collect
from edgepool.jobs.submitting import FORM_BLOB
from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.trace import TraceFile
from edgepool.scheduler.broker.link import patiently
from edgepool.scheduler.errors import JobFailed, JobGone, JobTimeout, RowsFailed
from edgepool.scheduler.ledger.calls import Status, read_status
from edgepool.scheduler.ledger.store import blob_pieces, next_results, unpack_batch

if TYPE_CHECKING:
    from edgepool.pool import Pool

T = TypeVar("T")
log = logging.getLogger("edgepool")
_PATIENCE_SECONDS = 120
_LOOK_SECONDS = 0.5
_TRACE_SECONDS = 2


class Job:
    """Its results stay in the pool until `result` or `stream` has read the last of them."""

    def __init__(self, pool: Pool, id: str, trace: str | None = None) -> None:
        self.id = id
        self._pool = pool  # A private pool lives for as long as a job refers to it.
        self._link, self._trace = pool.link, trace
        self._collected: tuple[dict[str, Array], dict[int, str]] | None = None
        self._last_report: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<edgepool.Job {self.id}>"

    def status(self) -> dict[str, Any]:
        """What `edgepool status --json` prints."""
        return self._last_report or self._pool.status(self.id)

    def cancel(self) -> None:
        """Stops the job, and deletes its rows and results from the pool."""
        read_status(self._link, self.id)
        self._link.call("cancel", self.id)

    def result(self, timeout: float | None = None, partial: bool = False) -> dict[str, Array]:
        """Waits for the job, and gives each output with its rows in input order.

        If rows failed it raises `RowsFailed`, unless `partial` says to leave them out.
        """
        if self._collected is None:
            found = collect(self.form, self.batches(timeout))
            self._collected = found.outputs, found.failures
            self.release()
        return checked_outputs(*self._collected, partial)

    @property
    def failures(self) -> dict[int, str]:
        """The reason for each row that failed. It waits for the job, as `result` does."""
        self.result(partial=True)
        assert self._collected is not None
        return self._collected[1]

    def stream(self, timeout: float | None = None) -> Iterator[Batch]:
        """Batches as they finish, in any order: `rows` numbers the entries of their `columns`."""
        yield from map(self.form.visible, self.batches(timeout))
        self.release()

    @property
    def form(self) -> ResultForm:
        return self._attached[0]

    @property
    def ids(self) -> list[str | int] | None:
        """Each row's id, or None if rows go by number."""
        if (names := self._attached[1]) is None:
            return None
        return [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in names]

    def batches(self, timeout: float | None = None) -> Iterator[Batch]:
        """Reads the results and leaves them in the pool."""
        deadline = None if timeout is None else time.monotonic() + timeout
        seen = np.zeros(self.form.count, bool)
        with TraceFile(self._trace) if self._trace else contextlib.nullcontext() as trace:
            yield from (batch for batch in self._batches(deadline, trace) if mark_new(seen, batch))
        if missing := len(seen) - np.count_nonzero(seen):
            raise JobFailed(
                f"Redis lost {missing:,} of the rows of the job {self.id}. "
                "Check that it evicts nothing, and submit the job again."
            )

    def release(self) -> None:
        """Lets the pool delete the results."""
        self._patiently(self._link.call, "collected", self.id)
        self._last_report = self._patiently(self.status)

    def _batches(self, deadline: float | None, trace: TraceFile | None) -> Iterator[Batch]:
        cursor, waiting = b"0", None
        while True:
            status = self._collectable()
            is_over = status.state == "done" and not (trace and _traces_are_due(status))
            wait = 0 if is_over else _LOOK_SECONDS
            results = self._patiently(next_results, self._link, self.id, cursor, wait)
            for result in results:
                cursor = result.id
                if result.blob:
                    yield unpack_batch(self._blob(result.blob))
                elif trace:
                    trace.write(*result.trace)
            if is_over and not results:
                self._collectable()  # Nobody else deleted the results meanwhile.
                return
            if not is_over and deadline is not None and time.monotonic() > deadline:
                raise JobTimeout(
                    f"The job {self.id} has {status.done} of {status.count} rows done."
                )
            if not results:
                waiting = self._say_why_it_waits(waiting)

    def _say_why_it_waits(self, said: str | None) -> str | None:
        waiting: str | None = self._patiently(self.status)["waiting"]
        if waiting and waiting != said:
            log.warning("The job is waiting. %s.", waiting)
        return waiting

    @functools.cached_property
    def _attached(self) -> tuple[ResultForm, tuple[bytes | int, ...] | None]:
        self._collectable()
        form, names = wire.unpack_pieces(self._blob(FORM_BLOB))
        return form, names

    def _blob(self, name: str) -> list[bytes]:
        if not (pieces := self._patiently(blob_pieces, self._link, self.id, name)):
            self._collectable()
            raise JobGone(f"Redis lost results of the job {self.id}. Submit it again.")
        return pieces

    def _collectable(self) -> Status:
        status = self._patiently(read_status, self._link, self.id)
        if status.error:
            raise JobFailed(f"The job {self.id} has no results. {status.error}")
        if status.collected:
            raise JobGone(f"The results of the job {self.id} were collected, and are gone.")
        if not status.submitted:
            raise JobGone(f"The job {self.id} is a `run`, or is still being submitted.")
        return status

    @staticmethod
    def _patiently(action: Callable[..., T], *arguments: Any) -> T:
        return patiently(lambda: action(*arguments), _PATIENCE_SECONDS)


def _traces_are_due(status: Status) -> bool:
    return status.traces_due > 0 and status.ended_ago < _TRACE_SECONDS


def checked_outputs(
    outputs: dict[str, Array], failures: dict[int, str], partial: bool
) -> dict[str, Array]:
    """Outputs with rows missing would no longer line up with the inputs, so that is an error."""
    if failures and not partial:
        row = min(failures)
        raise RowsFailed(
            f"{len(failures)} of the rows failed, first row {row}: {failures[row]}. "
            "Pass partial=True for the outputs of the others.",
            failures,
        )
    return outputs
