"""Runs variants of a graph on sample rows in this process, and times them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from edgepool.jobs.local import open_stages
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.neon.machine import instruction_set, supported
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.backend import Event, Profiler
from edgepool.ops.runtime.registry import Backends, present
from edgepool.ops.runtime.survey import Survey, survey

_TIMED_SECONDS, _TIMED_ROUNDS, _MOST_ROUNDS = 0.05, 3, 12
_CLEARLY = 1.15
"""A smaller ratio of two times may be noise, so it is timed for more rounds."""


class TrialGraph(NamedTuple):
    """`run` takes a batch, and in this process a profiler. A row that cannot run fails alone."""

    graph: FrozenGraph
    survey: Survey
    run: Callable[..., Batch]


class Machine:
    """What a job will run on: this process's backends, either those `named` or the default ones."""

    name = "this machine"
    may_gain_float16 = False
    """Whether a device with float16 may come later."""

    def __init__(self, named: Sequence[str] | None, threads: int | None) -> None:
        self._named, self._backends = named, Backends(threads)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Its backends and instruction sets. Machines of other kinds may choose differently."""
        return self._first, instruction_set().name if supported() else ""

    @property
    def has_float16(self) -> bool:
        return self._backends.works(self._first) and self._backends[self._first].has_float16

    def open(self, graph: FrozenGraph, like: Batch) -> TrialGraph:
        """`like` has rows of the types that the graph will get."""
        row = {port.name: np.asarray(like.columns[port.name][0]) for port in graph.inputs}
        found = survey(graph, {name: TensorInfo.of(x) for name, x in row.items()})
        runners = open_stages(graph, found, self._named, "auto", self._backends)

        def run(batch: Batch, profiler: Profiler | None = None) -> Batch:
            for runner in runners:
                batch = runner.run(batch, profiler)
            return batch

        return TrialGraph(graph, found, run)

    def speed_up(self, exact: TrialGraph, other: TrialGraph, rows: Batch) -> float:
        """The two take turns and the best of each counts, so other work does not tip the scale."""
        some = self._enough(exact, rows)
        slow = fast = math.inf
        for done in range(1, _MOST_ROUNDS + 1):
            slow, fast = min(slow, self._time(exact, some)), min(fast, self._time(other, some))
            if done >= _TIMED_ROUNDS and not 1 / _CLEARLY < slow / fast < _CLEARLY:
                break
        return slow / fast

    def losses(self, exact: TrialGraph, other: TrialGraph, rows: Batch) -> dict[str, float]:
        """The nodes that `other` makes slower, each with the share of its time that this costs."""
        some = self._enough(exact, rows)
        before, after = (_profile(trial, some) for trial in (exact, other))
        slower = (id for id in before if after.get(id, 0) > _CLEARLY * before[id])
        return {id: (after[id] - before[id]) / sum(after.values()) for id in slower}

    def _enough(self, exact: TrialGraph, rows: Batch) -> Batch:
        seconds = min(self._time(exact, rows.part(0, 1)) for _ in range(2))
        return rows.part(0, math.ceil(_TIMED_SECONDS / seconds))

    def _time(self, trial: TrialGraph, rows: Batch) -> float:
        clock = time.perf_counter if self._first == "opencl" else time.process_time
        start = clock()
        trial.run(rows)
        return max(clock() - start, 1e-6)

    @property
    def _first(self) -> str:
        return next(iter(self._named or present()), "reference")


def _profile(trial: TrialGraph, rows: Batch) -> dict[str, float]:
    """The seconds of each node that has a workload under its id, from each workload's best run."""
    runs: list[list[Event]] = [[] for _ in range(_TIMED_ROUNDS)]
    for events in runs:
        trial.run(rows, events.append)
    spent: dict[str, float] = {}
    for alike in zip(*runs, strict=False):
        spent[alike[0].id] = spent.get(alike[0].id, 0) + min(event.seconds for event in alike)
    return spent
