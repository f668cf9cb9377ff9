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
from edgepool.ops.runtime.registry import Backends, present
from edgepool.ops.runtime.survey import Survey, survey

_TIMED_SECONDS, _TIMED_ROUNDS = 0.03, 3


class TrialGraph(NamedTuple):
    """In `run`, a row that cannot be computed fails alone."""

    graph: FrozenGraph
    survey: Survey
    run: Callable[[Batch], Batch]


class Machine:
    """What a job will run on: this process's backends, either those `named` or the default ones."""

    name = "this machine"

    def __init__(self, named: Sequence[str] | None, threads: int | None) -> None:
        self._named, self._backends = named, Backends(threads)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Its backends and instruction sets. Machines of other kinds may choose differently."""
        return self._first, instruction_set().name if supported() else ""

    @property
    def has_float16(self) -> bool:
        return self._backends.works(self._first) and self._backends[self._first].has_float16

    @property
    def may_gain_float16(self) -> bool:
        """Whether a device with float16 may come later."""
        return False

    def open(self, graph: FrozenGraph, like: Batch) -> TrialGraph:
        """`like` has rows of the types that the graph will get."""
        row = {port.name: np.asarray(like.columns[port.name][0]) for port in graph.inputs}
        found = survey(graph, {name: TensorInfo.of(x) for name, x in row.items()})
        runners = open_stages(graph, found, self._named, "auto", self._backends)

        def run(batch: Batch) -> Batch:
            for runner in runners:
                batch = runner.run(batch)
            return batch

        return TrialGraph(graph, found, run)

    def speed_up(self, exact: TrialGraph, other: TrialGraph, rows: Batch) -> float:
        """The two take turns and the best of each counts, so other work does not tip the scale."""
        clock = time.perf_counter if self._first == "opencl" else time.process_time

        def seconds(trial: TrialGraph, count: int) -> float:
            start = clock()
            trial.run(rows.part(0, count))
            return max(clock() - start, 1e-6)

        count = math.ceil(_TIMED_SECONDS / min(seconds(exact, 1), seconds(exact, 1)))
        rounds = [[seconds(x, count) for x in (exact, other)] for _ in range(_TIMED_ROUNDS)]
        slow, fast = np.min(rounds, axis=0)
        return float(slow / fast)

    @property
    def _first(self) -> str:
        return next(iter(self._named or present()), "reference")
