"""A submitted job, from any process that knows its id."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

from edgepool.jobs.pool_engine import PoolEngine
from edgepool.ops.errors import InputError
from edgepool.scheduler.broker.link import patiently
from edgepool.scheduler.client.reports import job_report
from edgepool.scheduler.ledger import jobs, trips
from edgepool.scheduler.ledger.overview import read_overview
from edgepool.scheduler.ledger.status import read_status

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept
    from edgepool.jobs.results import Results
    from edgepool.ops.compiler.tensor import Array
    from edgepool.ops.rows.batch import Batch
    from edgepool.ops.rows.pipeline import ResultForm


class Job:
    """Its results stay in the pool until `result` or `stream` has read the last of them."""

    def __init__(self, engine: PoolEngine, id: str, trace: str | None = None) -> None:
        self.id, self.trace = id, trace
        self._engine = engine  # A private pool lives for as long as a job refers to it.
        self._link = engine.link
        self._results: Results | None = None
        self._failures: dict[int, str] | None = None
        self._last_report: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<edgepool.Job {self.id}>"

    def status(self) -> dict[str, Any]:
        """What `edgepool status --json` prints."""
        link = self._link
        return self._last_report or job_report(read_status(link, self.id), read_overview(link))

    def cancel(self) -> None:
        """Stops the job, and deletes its rows and results from the pool."""
        read_status(self._link, self.id)
        jobs.cancel(self._link, self.id)

    def result(self, timeout: float | None = None, partial: bool = False) -> Results:
        """Waits for the job, and gives each output with its rows in input order.

        If rows failed it raises `RowsFailed`, unless `partial` says to leave them out.
        """
        from edgepool.jobs.flow import collect

        if self._results is None:
            self._results = collect(self.form, self.ids, self.batches(timeout), self.kept)
        results = self._results.checked(partial)  # If this raises, the pool still has the job.
        if self._last_report is None:
            self.release()
        return results

    @property
    def failures(self) -> dict[int, str]:
        """The reason for each row that failed. It waits for the job, and deletes nothing."""
        if self._failures is None:
            for _ in self.batches():
                pass
        assert self._failures is not None
        return self._failures

    def stream(self, timeout: float | None = None) -> Iterator[Batch]:
        """Batches as they finish, in any order: `rows` numbers the entries of their `columns`."""
        from edgepool.jobs.results import for_users

        form = self.form
        yield from (for_users(form, form.flattened(form.visible(x))) for x in self.batches(timeout))
        self.release()

    @property
    def form(self) -> ResultForm:
        return self._attached[0]

    @property
    def ids(self) -> list[str | int] | None:
        """Each row's id, or None if rows go by number."""
        return self._attached[1]

    @property
    def kept(self) -> Kept | None:
        """Each row's cells in the columns that `keep` named."""
        if (packed := self._attached[2]) is None:
            return None
        from edgepool.inputs.kept import Kept

        return Kept.from_bytes(packed)

    def batches(self, timeout: float | None = None) -> Iterator[Batch]:
        """Reads the results and leaves them in the pool."""
        from edgepool.outputs.pictures import saving_pictures
        from edgepool.scheduler.client.collection import submitted_batches

        if not isinstance(timeout, Real | None):
            raise InputError(f"timeout is a number of seconds or None, not {timeout!r:.80}.")
        failures: dict[int, str] = {}
        batches = submitted_batches(self._link, self.id, self.form.count, self.trace, timeout)
        for batch in saving_pictures(self.form, self.ids, batches):
            failures.update(batch.failures)
            yield batch
        self._failures = dict(sorted(failures.items()))

    def release(self) -> None:
        """Lets the pool delete the results."""
        status = patiently(lambda: trips.close_job(self._link, self.id))
        self._last_report = job_report(status, patiently(lambda: read_overview(self._link)))

    @functools.cached_property
    def _attached(self) -> tuple[ResultForm, list[str | int] | None, Array | None]:
        from edgepool.scheduler.client.collection import submitted_form

        return submitted_form(self._link, self.id)
