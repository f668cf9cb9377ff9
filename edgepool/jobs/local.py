"""The engine that runs a job in this process, and the choice of backends here."""

import contextlib
import secrets
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.stage import Stage, StageRunner
from edgepool.ops.runtime.registry import Backends, checked_names, present
from edgepool.ops.runtime.survey import Survey
from edgepool.ops.runtime.trace import Recorder, TraceFile, tracing
from edgepool.scheduler.client.admission import JobRequest
from edgepool.scheduler.options import RunOptions, Split
from edgepool.scheduler.planning.partition import Tag, partition, stage_ends, tag
from edgepool.scheduler.planning.task_size import local_rows

_WORKER = "this process"
_OUT_OF_MEMORY = "This machine ran out of memory for the row. Retry it where there is more."


def local_stages(
    graph: FrozenGraph, survey: Survey, allowed: Sequence[str], split: Split
) -> tuple[list[Tag], list[Stage]]:
    """In one process a cut saves nothing, so it is made only where the backend must change."""
    tags = tag(survey, allowed := checked_names(allowed))
    return tags, partition(graph, tags, allowed, stage_ends(tags, split))


def open_stages(
    graph: FrozenGraph,
    survey: Survey,
    named: Sequence[str] | None,
    split: Split,
    backends: Backends,
) -> list[StageRunner]:
    """On the `named` backends, or on those present."""
    allowed = checked_names(_default_backends(survey) if named is None else named)
    _, stages = local_stages(graph, survey, allowed, split)
    for stage in stages:
        backends.works(stage.backends[0])  # A missing device is reported before any row runs.
    # At other shapes than the survey's, another backend may take a stage.
    return [
        StageRunner(stage, checked_names(stage.backends + allowed), backends) for stage in stages
    ]


def _default_backends(survey: Survey) -> list[str]:
    """The backends present, as far as the first that takes the whole model, and `reference`."""
    names = []
    for name in present():
        names.append(name)
        if not any(surveyed.refusal(name) for surveyed in survey.nodes):
            break
    return [*names, "reference"]


class LocalEngine:
    """Keeps each pipeline's stages open, with their plans and packed weights."""

    def __init__(self, options: RunOptions) -> None:
        if options.require:
            raise InputError("--require chooses among a pool's workers. Give --pool, or omit it.")
        self._options, self._backends = options, Backends(options.threads)
        self._runners: weakref.WeakKeyDictionary[RowPipeline, list[StageRunner]]
        self._runners = weakref.WeakKeyDictionary()

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> "LocalRun":
        pipeline, options = request.pipeline, self._options
        if pipeline not in self._runners:
            runners = self._runners[pipeline] = open_stages(
                pipeline.graph, pipeline.survey, options.backends, options.split, self._backends
            )
            runners[0].stage = replace(runners[0].stage, before=pipeline.before)
            runners[-1].stage = replace(runners[-1].stage, after=pipeline.after)
        return LocalRun(self._runners[pipeline], request, skip)

    def close(self) -> None:
        self._runners.clear()


class LocalRun:
    def __init__(
        self, runners: Sequence[StageRunner], request: JobRequest, skip: Array | None
    ) -> None:
        self._runners, self._request, self._skip = runners, request, skip
        self._size, self._tasks = request.options.batch_size or 1, 0

    def batches(self) -> Generator[Batch, None, None]:
        options = self._request.options
        with tracing(options.trace) as trace:
            for batch in self._request.source.batches(lambda: self._size, self._skip):
                start = time.perf_counter()
                result = self._run(batch, trace) if len(batch) else batch
                if len(batch) and not options.batch_size:
                    seconds, nbytes = time.perf_counter() - start, max(batch.nbytes, result.nbytes)
                    self._size = local_rows(self._size, len(batch), seconds, nbytes)
                yield result

    def summary(self) -> Mapping[str, Any]:
        used = sorted({name for runner in self._runners for name in runner.executor.used})
        workers = {_WORKER: {"tasks": self._tasks, "backends": used}}
        return {"job": secrets.token_hex(6), "tasks": self._tasks, "workers": workers}

    def _run(self, batch: Batch, trace: TraceFile | None) -> Batch:
        """A batch that does not fit in memory is halved, and a row that does not fails alone."""
        with contextlib.suppress(MemoryError):  # Leaving the block frees what the attempt held.
            return self._run_stages(batch, trace)
        if len(batch) == 1:
            return batch.failing({0: _OUT_OF_MEMORY})
        halves = batch.part(0, len(batch) // 2), batch.part(len(batch) // 2, len(batch))
        done = [self._run(half, trace) for half in halves]
        return Batch.join([*done, Batch(batch.rows[:0], {}, batch.failures)])

    def _run_stages(self, batch: Batch, trace: TraceFile | None) -> Batch:
        for number, runner in enumerate(self._runners):
            self._tasks += 1
            if trace is None:
                batch = runner.run(batch)
                continue
            recorder = Recorder()
            with recorder.span("task", f"stage {number}", rows=len(batch)):
                batch = runner.run(batch, recorder.workload)
            trace.write(_WORKER, "cpu", recorder.spans)
        return batch
