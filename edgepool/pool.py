"""A pool, as Python code uses it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from edgepool.ops.errors import InputError
from edgepool.options import JobOptions
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.connecting import connect
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.reports import job_report, worker_reports
from edgepool.scheduler.ledger.calls import read_fleet, read_status, read_statuses
from edgepool.scheduler.units import parse_size
from edgepool.worker.private.pool import PrivatePool, checked_count

if TYPE_CHECKING:
    from edgepool.graph import Graph
    from edgepool.job import Job
    from edgepool.ops.compiler.tensor import Array

    Model = str | os.PathLike[str] | Graph


class Pool:
    """The pool at a URL, at the URL in a file, or by default at EDGEPOOL_URL.

    Following jobs and workers needs no NumPy, so what runs a job is imported when first used.
    """

    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self.link = connect(url)
        self._stop: weakref.finalize[[], Pool] | None = None

    @classmethod
    def local(
        cls,
        workers: int | Sequence[str] = 1,
        backends: str | Sequence[str] | None = None,
        threads: int | None = None,
        tags: str | Sequence[str] = (),
        memory: int | str | None = None,
    ) -> Self:
        """A private pool on this machine, which lasts until it is closed or this process ends.

        `workers` is a count, or each worker's backends, as in `["neon", "opencl"]`. Unless
        `threads` and `memory` (as "512M") say otherwise, the workers share the machine equally.
        """
        from edgepool.ops.runtime.registry import checked_names

        each = workers if isinstance(workers, Sequence) else [backends] * checked_count(workers)
        checked_count(len(each))
        names = [None if entry is None else checked_names(entry) for entry in each]
        checked = JobOptions.of(threads=threads, require=tags)
        budget = None if memory is None else parse_size(str(memory))
        private = PrivatePool(names, checked.threads, checked.require, budget)
        self = cls.__new__(cls)
        self.link = Link(Address.of(private.url))
        self._stop = weakref.finalize(self, private.close)
        try:
            private.wait_until_ready()
        except BaseException:
            self.close()
            raise
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<edgepool.Pool at {self.link.address}>"

    @property
    def url(self) -> str:
        """It holds the password."""
        return self.link.address.url

    def close(self) -> None:
        """Ends a private pool. Jobs on any other go on."""
        self.link.close()
        if self._stop:
            self._stop()
            self.link.retire()

    def submit(self, model: Model, inputs: Any, **options: Any) -> Job:
        """Hands over all the rows: a dict of arrays, or paths. Job options are keywords."""
        from edgepool.job import Job
        from edgepool.jobs.submitting import submit
        from edgepool.jobs.work import prepare

        work = prepare(model, inputs, JobOptions.of(**options))
        return Job(self, submit(self.link, work), work.options.trace)

    def run(
        self, model: Model, inputs: Any, partial: bool = False, **options: Any
    ) -> dict[str, Array]:
        """`submit(...).result()`, but the rows are streamed, so Redis need not hold them all."""
        from edgepool.job import checked_outputs
        from edgepool.jobs.results import collect
        from edgepool.jobs.run import PoolRun
        from edgepool.jobs.work import prepare

        work = prepare(model, inputs, JobOptions.of(**options))
        run = PoolRun(self.link, work, None, None, self._stop is not None)
        with closing(run.batches()) as batches:
            found = collect(work.form, batches)
        return checked_outputs(found.outputs, found.failures, partial)

    def job(self, id: str) -> Job:
        from edgepool.job import Job

        read_status(self.link, id)
        return Job(self, id)

    def status(self, id: str) -> dict[str, Any]:
        """What `edgepool status --json` prints."""
        return job_report(read_status(self.link, id), read_fleet(self.link))

    def jobs(self) -> list[dict[str, Any]]:
        """What `edgepool jobs --json` prints."""
        fleet = read_fleet(self.link)
        return [job_report(status, fleet) for status in read_statuses(self.link)]

    def workers(self) -> list[dict[str, Any]]:
        """What `edgepool workers --json` prints."""
        return worker_reports(read_fleet(self.link))

    def drain(self, name: str) -> None:
        """Tells a worker to finish its tasks and leave."""
        if not self.link.call("drain", name):
            names = ", ".join(worker["name"] for worker in self.workers()) or "none"
            raise InputError(f"No live worker is called {name!r}. The pool has: {names}.")
