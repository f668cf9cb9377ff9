"""A pool, as Python code uses it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from edgepool.job import Job
from edgepool.jobs.pool_engine import PoolEngine
from edgepool.ops.errors import InputError
from edgepool.ops.runtime.registry import checked_names
from edgepool.options import JobKeywords, JobOptions
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.reports import absence_reports, job_report, worker_reports
from edgepool.scheduler.ledger.overview import read_overview
from edgepool.scheduler.ledger.slots import drain_worker
from edgepool.scheduler.ledger.status import read_status, read_statuses
from edgepool.scheduler.units import parse_size

if TYPE_CHECKING:
    from edgepool.graph import Model
    from edgepool.jobs.model import JobModel
    from edgepool.jobs.opening import Inputs
    from edgepool.jobs.results import Results


class Pool:
    """The pool at a URL, at the URL in a file, or by default at EDGEPOOL_URL.

    What loads a model is imported when first used, so that following jobs and workers is quick.
    """

    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self.engine = PoolEngine.at(url)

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
        each = (
            workers
            if not isinstance(workers, Sequence)
            else [None if entry is None else checked_names(entry) for entry in workers]
        )
        checked = JobOptions.of(threads=threads, require=tags)
        named = None if backends is None else checked_names(backends)
        budget = None if memory is None else parse_size(str(memory))
        self = cls.__new__(cls)
        self.engine = PoolEngine.private(each, named, checked.threads, checked.require, budget)
        try:
            self.engine.wait_until_ready()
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
    def link(self) -> Link:
        return self.engine.link

    @property
    def url(self) -> str:
        """It holds the password."""
        return self.link.address.url

    def close(self) -> None:
        """Ends a private pool. Jobs on any other go on."""
        self.engine.close()

    def submit(self, model: Model, inputs: Inputs, **options: Unpack[JobKeywords]) -> Job:
        """Hands over all the rows, and returns once they are on the broker's disk.

        Inputs are a dict of arrays, or paths. Job options are keywords.
        """
        from edgepool.jobs.narrowing import in_precision
        from edgepool.jobs.opening import open_inputs
        from edgepool.scheduler.client.request import JobRequest
        from edgepool.scheduler.client.submission import submit

        loaded = _loaded(model, options, is_submitted=True)
        loaded.options.refuse_update()
        _, source, _ = opened = open_inputs(loaded, inputs)
        pipeline, _ = in_precision(self.engine, loaded, opened)
        kept = source.kept.to_bytes() if source.kept else None
        job = submit(self.link, JobRequest(pipeline, source, loaded.options), source.ids(), kept)
        return Job(self.engine, job, loaded.options.trace)

    def run(
        self, model: Model, inputs: Inputs, partial: bool = False, **options: Unpack[JobKeywords]
    ) -> Results:
        """`submit(...).result()`, but the rows are streamed, so Redis need not hold them all."""
        from edgepool.jobs.flow import run_to_memory

        return run_to_memory(self.engine, _loaded(model, options), inputs).checked(partial)

    def job(self, id: str) -> Job:
        read_status(self.link, id)
        return Job(self.engine, id)

    def status(self, id: str) -> dict[str, Any]:
        """What `edgepool status --json` prints."""
        return job_report(read_status(self.link, id), read_overview(self.link))

    def jobs(self) -> list[dict[str, Any]]:
        """What `edgepool jobs --json` prints."""
        overview = read_overview(self.link)
        return [job_report(status, overview) for status in read_statuses(self.link)]

    def workers(self, absent: bool = False) -> list[dict[str, Any]]:
        """What `edgepool workers --json` prints. `absent` adds what was lost or taken out."""
        overview = read_overview(self.link)
        return worker_reports(overview) + (absence_reports(overview) if absent else [])

    def drain(self, name: str) -> None:
        """Tells a worker to finish its tasks and leave."""
        if not drain_worker(self.link, name):
            names = ", ".join(worker["name"] for worker in self.workers()) or "none"
            raise InputError(f"No live worker is called {name!r}. The pool has: {names}.")


def _loaded(model: Model, options: JobKeywords, is_submitted: bool = False) -> JobModel:
    from edgepool.jobs.model import JobModel

    return JobModel(model, JobOptions.of(**options), is_submitted=is_submitted)
