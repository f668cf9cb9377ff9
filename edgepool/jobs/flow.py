"""A job's way: a source's batches go through an engine, and into a sink."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from edgepool.inputs.source import NoRows
from edgepool.jobs.model import Inputs, JobModel
from edgepool.jobs.progress import progress_bar
from edgepool.jobs.results import MemorySink, Results
from edgepool.jobs.resuming import Resumption, resumed_source
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.journal import DONE, FAILED, MISSING
from edgepool.outputs.pictures import saving_pictures
from edgepool.outputs.sink import file_sink
from edgepool.outputs.target import Target
from edgepool.scheduler.client.request import JobRequest

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept

_NAMED_FILES = 3


class Run(Protocol):
    def batches(self) -> Generator[Batch, None, None]:
        """Finished batches in any order, which hold each row once, as a result or a failure."""

    def summary(self) -> Mapping[str, Any]:
        """The keys `job`, `tasks` and `workers`."""


class Engine(Protocol):
    """This process, or a pool."""

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> Run:
        """Leaves out the rows that `skip` marks. A run that resumes another has the same `key`."""

    def close(self) -> None: ...


class Sink(Protocol):
    """A journal, or memory."""

    def keep(self, batch: Batch) -> int:
        """Says how many of the rows were new."""


def run_to_memory(
    engine: Engine, model: JobModel, inputs: Inputs, progress: bool = False
) -> Results:
    model.options.refuse_update()
    pipeline, source, _ = model.open(inputs)
    run, sink = engine.start(JobRequest(pipeline, source, model.options)), MemorySink(pipeline.form)
    with contextlib.closing(run.batches()) as batches:
        pictured = saving_pictures(pipeline.form, source.ids(), batches)
        _pour(pictured, sink, source.count if progress else None)
    return sink.results(source.ids(), source.kept)


def run_to_file(
    engine: Engine,
    model: JobModel,
    inputs: Inputs,
    target: Target,
    how: Resumption,
    progress: bool = True,
    read_back: Callable[[Results], object] | None = None,
) -> dict[str, Any]:
    """Resumes from the journal beside the target. Gives the job's summary.

    `read_back` is given all that was written, in memory.
    """
    try:
        pipeline, source, paths = model.open(inputs)
    except NoRows:
        if how.update and not (how.overwrite or read_back) and (summary := _as_it_is(target)):
            return summary
        raise
    target.check_holds(pipeline.form)
    target.check_apart([*model.files(), *paths], model.options.trace)
    recipe = model.digest(pipeline)
    first_skipped = list(itertools.islice(source.skipped(), _NAMED_FILES))
    with file_sink(target, pipeline.form) as sink:
        for_updates = how.update or (how.retry and sink.journal.is_for_updates)
        source = resumed_source(sink, source, recipe, how)
        journal = sink.journal
        resumed, saved = journal.count(DONE), source.count - journal.count(MISSING)
        digest = hashlib.sha256((recipe + source.fingerprint).encode()).hexdigest()
        run = engine.start(
            JobRequest(pipeline, source, model.options),
            journal.state != MISSING if saved else None,
            (os.path.abspath(target.path), digest),
        )
        with contextlib.closing(run.batches()) as batches:
            pictured = saving_pictures(pipeline.form, source.ids(), batches)
            _pour(pictured, sink, source.count if progress else None, saved)
        sink.publish(source.ids, source.stamps, for_updates, source.kept)
        if read_back:
            read_back(collect(pipeline.form, source.ids(), journal.in_order(), source.kept))
    counts = {"rows": source.count, "failed": journal.count(FAILED), "resumed": resumed}
    notes = {"skipped": 0, "truncated": 0, **source.notes}
    named = {"first_skipped": first_skipped} if first_skipped else {}
    return {**run.summary(), "state": "done", **counts, **notes, **named}


def _as_it_is(target: Target) -> dict[str, Any] | None:
    """The summary of an update that finds no inputs, if its output is whole."""
    with file_sink(target, ResultForm(())) as sink:
        if not (sink.journal.is_published and target.path.exists()):
            return None
        kept = sink.journal.count(DONE)
    counts = dict.fromkeys(["failed", "skipped", "truncated", "tasks"], 0)
    return {"job": None, "state": "done", "rows": kept, "resumed": kept, "workers": {}, **counts}


def collect(
    form: ResultForm,
    ids: Iterable[str | int] | None,
    batches: Iterable[Batch],
    kept: "Kept | None" = None,
) -> Results:
    sink = MemorySink(form)
    _pour(batches, sink)
    return sink.results(ids, kept)


def save(
    target: Target,
    form: ResultForm,
    ids: Sequence[str | int] | None,
    batches: Iterable[Batch],
    overwrite: bool,
    kept: "Kept | None" = None,
) -> None:
    """Writes a submitted job's results. The pool still has them, so no journal is left behind."""
    target.check_holds(form)
    with file_sink(target, form) as sink:
        sink.restart(form.count, overwrite, "this job would replace them")
        _pour(batches, sink, form.count)
        sink.publish(lambda: ids, kept=kept)


def _pour(batches: Iterable[Batch], sink: Sink, total: int | None = None, done: int = 0) -> None:
    """With a `total`, it shows progress."""
    with progress_bar(total, done) as advance:
        for batch in batches:
            advance(sink.keep(batch))
