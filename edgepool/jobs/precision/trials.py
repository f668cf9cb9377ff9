"""Runs variants of a graph on sample rows in this process."""

import math
import time
from collections.abc import Sequence

import numpy as np

from edgepool.jobs.local import open_stages
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.neon.machine import instruction_set, supported
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.runtime.survey import survey

_TIMED_SECONDS, _TIMED_ROUNDS = 0.03, 3


class Machine:
    """This process's backends: those `named`, or else the default ones."""

    def __init__(self, named: Sequence[str] | None, threads: int | None) -> None:
        self.named, self.backends = named, Backends(threads)

    @property
    def name(self) -> str:
        """Differs between machines that may choose differently."""
        return f"{self.named} {instruction_set().name if supported() else ''}"

    @property
    def has_float16(self) -> bool:
        names = self.named or ["neon"] * bool(supported())
        return (
            self.backends.works(names[0]) and self.backends[names[0]].has_float16
            if names
            else False
        )

    @property
    def weight_bits(self) -> int:
        """x86 without VNNI adds pairs of products in 16 bits, which only 7-bit weights fit."""
        return 7 if supported() and instruction_set().name in ("avx2", "avx512") else 8


class TrialGraph:
    """A graph that is open on the machine. `like` has rows of the types that it will get."""

    def __init__(self, machine: Machine, graph: FrozenGraph, like: Batch) -> None:
        infos = {
            port.name: TensorInfo.of(np.asarray(like.columns[port.name][0]))
            for port in graph.inputs
        }
        found = survey(graph, infos)
        self._runners = open_stages(graph, found, machine.named, "auto", machine.backends)

    def run(self, batch: Batch) -> Batch:
        """A row that cannot be computed fails alone."""
        for runner in self._runners:
            batch = runner.run(batch)
        return batch

    def seconds(self, batch: Batch) -> float:
        start = time.perf_counter()
        self.run(batch)
        return time.perf_counter() - start


def speed_up(exact: TrialGraph, other: TrialGraph, rows: Batch) -> float:
    """The two take turns and the best of each counts, so that other work does not tip the scale."""
    first = rows.part(0, 1)
    count = math.ceil(_TIMED_SECONDS / min(exact.seconds(first), exact.seconds(first)))
    some = rows.part(0, count)
    slow, fast = np.min(
        [[x.seconds(some) for x in (exact, other)] for _ in range(_TIMED_ROUNDS)], 0
    )
    return float(slow / fast)
