"""A job's way: a source's batches go through an engine, and into a sink."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from edgepool.inputs.source import NoRows, Source
from edgepool.jobs.carrying import started
from edgepool.jobs.engine import Engine, Run, records_by_row
from edgepool.jobs.model import JobModel
from edgepool.jobs.narrowing import in_precision
from edgepool.jobs.opening import Inputs, as_in_journal, open_inputs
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


class Sink(Protocol):
    """A journal, or memory."""

    def keep(self, batch: Batch) -> int:
        """Says how many of the rows were new."""


def run_to_memory(
    engine: Engine, model: JobModel, inputs: Inputs, progress: bool = False
) -> Results:
    model.options.refuse_update()
    _, source, _ = opened = open_inputs(model, inputs)
    pipeline, _ = in_precision(engine, model, opened)
    run = started(engine, JobRequest(pipeline, source, model.options))
    sink = MemorySink(pipeline.form)
    _run_into(sink, run, pipeline.form, source, progress)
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
        opened = open_inputs(model, inputs)
    except NoRows:
        if how.update and not (how.overwrite or read_back) and (summary := _as_it_is(target)):
            return summary
        raise
    target.check_holds(opened.pipeline.form)
    target.check_apart([*model.files(), *opened.paths], model.options.trace)
    with file_sink(target, opened.pipeline.form) as sink:
        if how.update:
            sink.recall()
        if (how.update or how.retry) and not how.overwrite:
            opened = as_in_journal(model, opened, sink.journal.header.get("recipe"))
            sink.form = opened.pipeline.form
        first_skipped = list(itertools.islice(opened.source.skipped(), _NAMED_FILES))
        for_updates = how.update or (how.retry and sink.journal.is_for_updates)
        source = resumed_source(sink, model, opened, how)
        journal = sink.journal
        resumed, is_saved = journal.count(DONE), journal.state != MISSING
        pipeline, choices = in_precision(engine, model, opened, journal.precisions)
        with target.writing():
            journal.keep_precisions(choices)
        identity = b"".join([(journal.header["recipe"] + source.fingerprint).encode(), *choices])
        run = started(
            engine,
            JobRequest(pipeline, source, model.options),
            is_saved if is_saved.any() else None,
            (os.path.abspath(target.path), hashlib.sha256(identity).hexdigest()),
            journal.in_order(),
        )
        _run_into(sink, run, pipeline.form, source, progress, is_saved)
        records = sink.finish(source, for_updates)
        if read_back:
            read_back(collect(pipeline.form, source.ids(), journal.in_order(), source.kept))
    counts = {"rows": source.count, "failed": journal.count(FAILED), "resumed": resumed}
    many = {"records": records, "unit": source.unit} if pipeline.form.keys else {}
    notes = {"skipped": 0, "truncated": 0, **source.notes}
    named: dict[str, Any] = {"first_skipped": first_skipped} if first_skipped else {}
    named |= pipeline.form.precisions
    return {**run.summary(), "state": "done", **counts, **many, **notes, **named}


def _as_it_is(target: Target) -> dict[str, Any] | None:
    """The summary of an update that finds no inputs, if its output is whole."""
    with file_sink(target, ResultForm(())) as sink:
        sink.recall()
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
        _pour(batches, sink, np.broadcast_to(1, form.count))
        sink.publish(lambda: ids, kept)


def _run_into(
    sink: Sink,
    run: Run,
    form: ResultForm,
    source: Source,
    progress: bool,
    done: Array | bool = False,
) -> None:
    weights = records_by_row(source) if progress else None
    with contextlib.closing(run.batches()) as batches:
        _pour(saving_pictures(form, source.ids(), batches), sink, weights, source.unit, done)


def _pour(
    batches: Iterable[Batch],
    sink: Sink,
    weights: Array | None = None,
    unit: str = "rows",
    done: Array | bool = False,
) -> None:
    """With `weights`, it shows progress: each row is so many of `unit`. `done` marks saved rows."""
    total, before = (None, 0) if weights is None else (weights.sum(), weights.sum(where=done))
    with progress_bar(total and int(total), int(before), unit) as advance:
        for batch in batches:
            if sink.keep(batch) and weights is not None:
                advance(int(weights[batch.rows].sum() + weights[list(batch.failures)].sum()))
