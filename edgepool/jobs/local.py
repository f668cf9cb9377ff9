"""The engine that runs a job in this process, and the choice of backends here."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.options import RunOptions, Split
from edgepool.scheduler.planning.partition import Tag, partition, stage_ends, tag
from edgepool.scheduler.planning.task_size import local_rows

_WORKER = "this process"
_NO_POOL = "--require chooses among a pool's workers. Give --pool, or omit it."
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


@dataclass
class _OpenPipeline:
    """Threads take turns on the stages, and one job's batch size is where the next one starts."""

    runners: Sequence[StageRunner]
    lock: threading.Lock
    batch_size: int


class LocalEngine:
    """Keeps each pipeline's stages open, with their plans and packed weights."""

    def __init__(self, options: RunOptions) -> None:
        if options.require:
            raise InputError(_NO_POOL)
        self._options, self._backends = options, Backends(options.threads)
        self._opened: weakref.WeakKeyDictionary[RowPipeline, _OpenPipeline]
        self._opened = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> LocalRun:
        pipeline, options = request.pipeline, self._options
        with self._lock:
            if pipeline not in self._opened:
                runners = self._runners(pipeline, options.backends)
                runners[0].stage = replace(
                    runners[0].stage, before=pipeline.before, splitter=pipeline.splitter
                )
                runners[-1].stage = replace(runners[-1].stage, after=pipeline.last_steps)
                self._opened[pipeline] = _OpenPipeline(runners, self._lock, options.batch_size or 1)
            return LocalRun(self._opened[pipeline], request, skip)

    def close(self) -> None:
        self._opened.clear()

    def _runners(self, pipeline: RowPipeline, named: Sequence[str] | None) -> list[StageRunner]:
        split = self._options.split
        own = open_stages(pipeline.graph, pipeline.survey, named, split, self._backends)
        if not (then := pipeline.then):
            return own
        if then.tags:
            raise InputError(_NO_POOL)
        second = self._runners(then.pipeline, then.backends or named)
        stages = pipeline.joined([x.stage for x in own], [x.stage for x in second])
        for runner, stage in zip(own + second, stages, strict=True):
            runner.stage = stage
        return own + second


class LocalRun:
    def __init__(self, opened: _OpenPipeline, request: JobRequest, skip: Array | None) -> None:
        self._opened, self._request, self._skip = opened, request, skip
        self._tasks = 0

    def batches(self) -> Generator[Batch, None, None]:
        options = self._request.options
        with tracing(options.trace) as trace:
            for batch in self._request.source.batches(lambda: self._opened.batch_size, self._skip):
                with self._opened.lock:
                    start = time.perf_counter()
                    result = self._run(batch, trace) if len(batch) else batch
                    seconds = time.perf_counter() - start
                if len(batch) and not options.batch_size:
                    nbytes = max(batch.nbytes, result.nbytes)
                    self._opened.batch_size = local_rows(
                        self._opened.batch_size, len(batch), seconds, nbytes
                    )
                yield result

    def summary(self) -> Mapping[str, Any]:
        used = sorted({name for runner in self._opened.runners for name in runner.executor.used})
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
        return Batch.join([*done, batch.only_failures()])

    def _run_stages(self, batch: Batch, trace: TraceFile | None) -> Batch:
        for number, runner in enumerate(self._opened.runners):
            self._tasks += 1
            if trace is None:
                batch = runner.run(batch)
                continue
            recorder = Recorder()
            with recorder.span("task", f"stage {number}", rows=len(batch)):
                batch = runner.run(batch, recorder.workload)
            trace.write(_WORKER, "cpu", recorder.spans)
        return batch
