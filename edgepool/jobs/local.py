"""The engine that runs a job in this process, and the choice of backends here."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from edgepool.jobs.engine import records_by_row
from edgepool.jobs.lanes import Lane, paying
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import Batch, in_halves
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.stage import Stage, StageRunner
from edgepool.ops.rows.state import first_state
from edgepool.ops.rows.team import end_idle_processes, spawn_early
from edgepool.ops.runtime.registry import DEVICE, Backends, checked_names, present
from edgepool.ops.runtime.survey import Survey
from edgepool.ops.runtime.trace import Recorder, TraceFile, tracing
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.options import RunOptions, Split
from edgepool.scheduler.planning.partition import Tag, partition, stage_ends, tag

WORTH_A_GPU_SECONDS = 10.0
"""Work that a usual CPU ends sooner does not repay starting a GPU."""
_LOOK_AGAIN_SECONDS = 0.25
_MOST_EARLY_BYTES, _RECORD_BYTES = 2**28, 2**10
"""A stream holds the results that overtake a batch. Past so many bytes, no new batch starts."""
_WORKER = "this process"
_NO_POOL = "--require chooses among a pool's workers. Give --pool, or omit it."
_OUT_OF_MEMORY = "This machine ran out of memory for the row. Retry it where there is more."


def local_stages(
    graph: FrozenGraph, survey: Survey, named: Sequence[str] | None, split: Split
) -> tuple[list[Tag], list[Stage]]:
    """In one process a cut saves nothing, so it is made only where the backend must change."""
    tags = tag(survey, allowed := _allowed(survey, named))
    return tags, partition(graph, tags, allowed, stage_ends(tags, split))


def open_stages(
    graph: FrozenGraph,
    survey: Survey,
    named: Sequence[str] | None,
    split: Split,
    backends: Backends,
) -> list[StageRunner]:
    """On the `named` backends, or on those present."""
    allowed = _allowed(survey, named)
    _, stages = local_stages(graph, survey, allowed, split)
    for stage in stages:
        backends.works(stage.backends[0])  # A missing device is reported before any row runs.
    # At other shapes than the survey's, another backend may take a stage.
    return [
        StageRunner(stage, checked_names(stage.backends + allowed), backends) for stage in stages
    ]


def _allowed(survey: Survey, named: Sequence[str] | None) -> tuple[str, ...]:
    """Those `named`, or else those present as far as the first that takes the whole model."""
    if named is not None:
        return checked_names(named)
    names = []
    for name in present():
        names.append(name)
        if not any(surveyed.refusal(name) for surveyed in survey.nodes):
            break
    return checked_names([*names, "reference"])


@dataclass
class _OpenPipeline:
    """`own` is the lane that the options ask for. `expected` sums the seconds that its jobs would
    take on a usual CPU, until they are enough to look for a GPU."""

    own: Lane
    expected: float | None
    gpu: Lane | None = None

    def lanes(self) -> list[Lane]:
        return paying(self.own, self.gpu) if self.gpu else [self.own]


class LocalEngine:
    """Keeps each pipeline's stages open, with their plans and packed weights."""

    def __init__(self, options: RunOptions) -> None:
        if options.require:
            raise InputError(_NO_POOL)
        self._options, self._backends = options, Backends(options.threads)
        self._beside = Backends(options.threads)
        self._opened: weakref.WeakKeyDictionary[RowPipeline, _OpenPipeline]
        self._opened = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> LocalRun:
        pipeline, named = request.pipeline, self._options.backends
        with self._lock:
            if pipeline not in self._opened:
                own = self._lane(request, named, self._backends)
                self._opened[pipeline] = _OpenPipeline(own, None if named else 0.0)
            opened = self._opened[pipeline]
            if opened.expected is not None:
                runs = records_by_row(request.source).sum(where=True if skip is None else ~skip)
                opened.expected += opened.own.usual_pace * int(runs)
                if opened.expected >= WORTH_A_GPU_SECONDS:
                    opened.expected, opened.gpu = None, self._gpu_lane(request, opened.own)
            return LocalRun(opened, request, skip)

    def other_machines(self) -> None:
        return None

    def close(self) -> None:
        self._opened.clear()
        end_idle_processes()

    def _gpu_lane(self, request: JobRequest, own: Lane) -> Lane | None:
        """A model with state runs a row at a time, which no GPU gains on."""
        pipeline = request.pipeline
        if own.is_on_device or first_state(pipeline.graph) or DEVICE not in present():
            return None
        if any(surveyed.refusal(DEVICE) for surveyed in pipeline.survey.nodes):
            return None
        spawn_early(() if pipeline.splitter else pipeline.before, own.runners[0].threads)
        return self._lane(request, [DEVICE, *present()], self._beside)

    def _lane(self, request: JobRequest, named: Sequence[str] | None, backends: Backends) -> Lane:
        runners = self._runners(pipeline := request.pipeline, named, backends)
        first, last = runners[0], runners[-1]
        first.stage = replace(first.stage, before=pipeline.before, splitter=pipeline.splitter)
        last.stage = replace(last.stage, after=pipeline.last_steps)
        return Lane(request, runners, self._options.batch_size)

    def _runners(
        self, pipeline: RowPipeline, named: Sequence[str] | None, backends: Backends
    ) -> list[StageRunner]:
        own = open_stages(pipeline.graph, pipeline.survey, named, self._options.split, backends)
        if not (then := pipeline.then):
            return own
        if then.tags:
            raise InputError(_NO_POOL)
        second = self._runners(then.pipeline, then.backends or named, backends)
        stages = pipeline.joined([x.stage for x in own], [x.stage for x in second])
        for runner, stage in zip(own + second, stages, strict=True):
            runner.stage = stage
        return own + second


@dataclass(eq=False)
class _Started:
    """`overtaken` has the bytes of the results of later batches that have ended before this one."""

    lane: Lane
    batch: Batch
    overtaken: int = 0


class LocalRun:
    """The caller's thread reads and writes, while each batch under way has a thread of its own.

    Those are daemons, so that Ctrl-C need not wait for a long batch or a device that hangs.
    """

    def __init__(self, opened: _OpenPipeline, request: JobRequest, skip: Array | None) -> None:
        self._opened, self._request, self._skip = opened, request, skip
        self._tasks = 0
        self._under_way: list[_Started] = []
        self._ended: SimpleQueue[tuple[_Started, Batch | BaseException]] = SimpleQueue()
        self._short_of_memory: list[tuple[Lane, Batch]] = []

    def batches(self) -> Generator[Batch, None, None]:
        source, lane = self._request.source, self._opened.lanes()[0]
        batches = source.batches(lambda: lane.batch_size, self._skip)  # Sized for the free lane.
        with tracing(self._request.options.trace) as trace:
            try:
                for batch in batches:
                    if not len(batch):
                        yield batch
                    elif trace or len(batch) == source.count or not self._overlaps(lane):
                        yield self._run_alone(lane, batch, trace)
                    else:
                        self._start(lane, batch)
                        while not (free := self._free_lane()):
                            yield from self._next_ended()
                        lane = free
            except Exception:  # What is under way is kept, as it would be without the overlap.
                while self._under_way:
                    with contextlib.suppress(Exception):
                        yield from self._next_ended()
                raise
            yield from self._all_ended()

    def summary(self) -> Mapping[str, Any]:
        lanes = filter(None, (self._opened.own, self._opened.gpu))
        used = sorted(
            {name for x in lanes for runner in x.runners for name in runner.executor.used}
        )
        workers = {_WORKER: {"tasks": self._tasks, "backends": used}}
        return {"job": secrets.token_hex(6), "tasks": self._tasks, "workers": workers}

    def _overlaps(self, lane: Lane) -> bool:
        """One core gains nothing by it, and a CPU's first batches each size the next."""
        has_gpu = self._opened.gpu is not None or lane.is_on_device
        return has_gpu or (lane.depth > 1 and not lane.is_growing)

    def _free_lane(self) -> Lane | None:
        if self._short_of_memory or not self._ended.empty():
            return None
        if any(x.overtaken > _MOST_EARLY_BYTES for x in self._under_way):
            return None
        busy = [x.lane for x in self._under_way]
        return next((x for x in self._opened.lanes() if busy.count(x) < x.depth), None)

    def _start(self, lane: Lane, batch: Batch) -> None:
        def run() -> None:
            try:
                self._ended.put((started, lane.timed(work, batch)))
            except BaseException as error:
                outcome = MemoryError() if isinstance(error, MemoryError) else error
                self._ended.put((started, outcome))  # A traceback would hold the arrays.

        work = functools.partial(self._run_stages, lane, None)
        self._under_way.append(started := _Started(lane, batch))
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # There is no room for a thread's stack.
            self._ended.put((started, MemoryError()))

    def _next_ended(self) -> Iterator[Batch]:
        """A batch that ran out of memory beside others runs again once they have ended."""
        if not self._under_way:
            yield self._run_alone(*self._short_of_memory.pop(), None)
            return
        try:
            started, outcome = self._ended.get(timeout=_LOOK_AGAIN_SECONDS)
        except Empty:
            return
        earlier = self._under_way[: self._under_way.index(started)]
        self._under_way.remove(started)
        if isinstance(outcome, MemoryError):
            self._short_of_memory.append((started.lane, started.batch))
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            for slow in earlier:
                slow.overtaken += outcome.nbytes + _RECORD_BYTES * len(outcome)
            yield outcome

    def _all_ended(self) -> Iterator[Batch]:
        while self._under_way or self._short_of_memory:
            yield from self._next_ended()

    def _run_alone(self, lane: Lane, batch: Batch, trace: TraceFile | None) -> Batch:
        work = functools.partial(self._run_stages, lane, trace)
        return lane.timed(
            lambda whole: in_halves(work, whole, (MemoryError,), lambda _: _OUT_OF_MEMORY), batch
        )

    def _run_stages(self, lane: Lane, trace: TraceFile | None, batch: Batch) -> Batch:
        for number, runner in enumerate(lane.runners):
            self._tasks += 1
            if trace is None:
                batch = runner.run(batch)
                continue
            recorder = Recorder()
            with recorder.span("task", f"stage {number}", rows=len(batch)):
                batch = runner.run(batch, recorder.workload)
            trace.write(_WORKER, "cpu", recorder.spans)
        return batch
