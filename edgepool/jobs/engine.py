"""What runs a job's rows: a pool, or this process."""

import contextlib
import secrets
import time
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from edgepool.jobs.work import Work
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.runtime.registry import Backends, checked_names
from edgepool.ops.runtime.trace import Recorder, TraceFile
from edgepool.scheduler.planning.partition import partition, tag
from edgepool.session import default_backends

_WORKER = "this process"
_BATCH_SECONDS = 0.25
"""Long enough to hide a batch's own cost, and short enough for progress and for a kill."""

_BATCH_BYTES, _BATCH_ROWS = 2 * 2**20, 2**14


class Run(Protocol):
    def batches(self) -> Generator[Batch, None, None]:
        """Finished batches in any order, which hold each row once, as a result or a failure."""

    def summary(self) -> Mapping[str, Any]:
        """The keys `job`, `tasks` and `workers`."""


class Engine(Protocol):
    def start(self, work: Work, skip: Array | None, key: str) -> Run:
        """Leaves out the rows that `skip` marks. A run that resumes another has the same `key`."""


class InProcess:
    def start(self, work: Work, skip: Array | None, key: str) -> Run:
        return _InProcessRun(work, skip)


class _InProcessRun:
    def __init__(self, work: Work, skip: Array | None) -> None:
        options = work.options
        allowed = (
            default_backends(work.survey)
            if options.backends is None
            else checked_names(options.backends)
        )
        stages = partition(work.graph, tag(work.survey, allowed), options.split, allowed)
        stages[0] = replace(stages[0], before=work.before)
        stages[-1] = replace(stages[-1], after=work.after)
        backends = Backends(options.threads)
        for stage in stages:
            backends.works(stage.backends[0])  # A missing device is reported before the job starts.
        self._runners = [
            StageRunner(stage, list(dict.fromkeys(stage.backends + allowed)), backends)
            for stage in stages
        ]
        self._work, self._skip = work, skip
        self._size, self._tasks = options.batch_size or 1, 0

    def batches(self) -> Generator[Batch, None, None]:
        path = self._work.options.trace
        with TraceFile(path) if path else contextlib.nullcontext() as trace:
            for batch in self._work.source.batches(lambda: self._size, self._skip):
                start = time.perf_counter()
                result = self._run(batch, trace) if len(batch) else batch
                if len(batch) == self._size and not self._work.options.batch_size:
                    self._resize(time.perf_counter() - start, max(batch.nbytes, result.nbytes))
                yield result

    def summary(self) -> Mapping[str, Any]:
        used = sorted({name for runner in self._runners for name in runner.executor.used})
        workers = {_WORKER: {"tasks": self._tasks, "backends": used}}
        return {"job": secrets.token_hex(6), "tasks": self._tasks, "workers": workers}

    def _run(self, batch: Batch, trace: TraceFile | None) -> Batch:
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

    def _resize(self, seconds: float, nbytes: int) -> None:
        """By powers of two, so that few sizes of batch have to be planned."""
        if seconds < _BATCH_SECONDS / 2 and nbytes < _BATCH_BYTES / 2:
            self._size = min(self._size * 2, _BATCH_ROWS)
        elif seconds > _BATCH_SECONDS * 4 or nbytes > _BATCH_BYTES * 2:
            self._size = max(self._size // 2, 1)
