"""Runs a graph on a backend, specialising it for each shape that arrives."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from edgepool.ops.compiler.replay.replayer import Replayer
from edgepool.ops.compiler.replay.structure import are_alike
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import DeviceError
from edgepool.ops.graph.duplicates import without_duplicates
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.specialise import Segment
from edgepool.ops.runtime.arena import Arena
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.chunks import Chunked
from edgepool.ops.runtime.columns import Column, joined_rows, take
from edgepool.ops.runtime.planner import PlanRequest, collector_paused, in_float32, planned
from edgepool.ops.runtime.program import Program
from edgepool.ops.runtime.registry import Backends

CACHED_SHAPES = 32


class Specialised(NamedTuple):
    """A graph at the shapes of one row. `rest` is what follows a size that depends on data."""

    chunked: Chunked
    rest: Executor | None


class _Part(NamedTuple):
    """Some of the rows of a call, and their places in it."""

    columns: dict[str, Column]
    rows: Array


class Executor:
    """Runs one graph. Each plan goes to the first backend of `names` that takes all of its ops.

    The executor for the rest of a graph, after a size that depends on data, shares the `arenas` of
    the one before it. `steering` names its inputs whose values decide shapes.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        names: Sequence[str],
        backends: Backends,
        steering: frozenset[str] = frozenset(),
        arenas: dict[str, Arena] | None = None,
    ) -> None:
        self.graph = graph
        self._is_rest = arenas is not None
        self.used: set[str] = set()
        self._names = names
        self._backends = backends
        self._steering = steering
        self._arenas = {} if arenas is None else arenas
        self._specialised: LRUCache[Hashable, Specialised] = LRUCache(CACHED_SHAPES)
        self._rests = weakref.WeakSet[Executor]()
        self._lock = threading.Lock()

    def run(
        self, inputs: Mapping[str, Array], profiler: Profiler | None = None
    ) -> dict[str, Array]:
        """Runs the graph once."""
        columns = {port.name: inputs[port.name][np.newaxis] for port in self.graph.inputs}
        return {name: np.asarray(c[0]) for name, c in self.map(columns, 1, profiler).items()}

    def map(
        self, columns: Mapping[str, Column], rows: int, profiler: Profiler | None = None
    ) -> dict[str, Column]:
        """Runs the graph once for each row of the columns, which have at least one.

        Rows that agree in shape run together. An output whose shape varies comes as a list.
        """
        given = {port.name: columns[port.name] for port in self.graph.inputs}
        # A list and not recursion, because a loop may end a segment in each of its iterations.
        pending: list[tuple[Executor, _Part]] = [(self, _Part(given, np.arange(rows)))]
        done: list[_Part] = []
        with self._lock:
            while pending:
                executor, whole = pending.pop()
                for part in executor._alike(whole):
                    outputs, rest = executor._map_alike(part.columns, len(part.rows), profiler)
                    self.used |= executor.used
                    if rest is None:
                        done.append(_Part(outputs, part.rows))
                    else:
                        pending.append((rest, _Part(outputs, part.rows)))
        if len(done) == 1:
            return done[0].columns
        order = np.argsort(np.concatenate([part.rows for part in done]))
        return {
            name: take(joined_rows([part.columns[name] for part in done]), order)
            for name in done[0].columns
        }

    def specialised(self, row: Mapping[str, Array]) -> Specialised:
        """The graph at the shapes of one run's inputs."""
        key = self._key(row), len(self._backends.failed)
        if (found := self._specialised.get(key)) is None:
            with collector_paused():
                found = self._specialised[key] = self._specialise(row)
        return found

    def small_program(self, inputs: Mapping[str, Array]) -> Program | None:
        """The program that is all of a run at these shapes, if there is one and it is small."""
        chunked, rest = self.specialised({p.name: inputs[p.name] for p in self.graph.inputs})
        return chunked.program(1) if rest is None and chunked.program(1).is_small else None

    def _key(self, row: Mapping[str, Array]) -> Hashable:
        steering = tuple(x.tobytes() for name, x in row.items() if name in self._steering)
        return tuple((x.dtype, x.shape) for x in row.values()), steering

    def _alike(self, whole: _Part) -> list[_Part]:
        """Groups the rows that have the same shapes, and the same values in the steering inputs."""
        columns = whole.columns
        steering = (np.asarray(columns[name]) for name in columns.keys() & self._steering)
        if all(isinstance(c, np.ndarray) for c in columns.values()) and all(
            x.tobytes() == x[:1].tobytes() * len(x) for x in steering
        ):
            return [whole]
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for row in range(len(whole.rows)):
            groups[self._key({name: c[row] for name, c in columns.items()})].append(row)
        return [
            _Part({name: take(c, group) for name, c in columns.items()}, whole.rows[group])
            for group in groups.values()
        ]

    def _map_alike(
        self, columns: Mapping[str, Column], rows: int, profiler: Profiler | None
    ) -> tuple[dict[str, Column], Executor | None]:
        arrays = {name: np.asarray(column) for name, column in columns.items()}
        chunked, rest = self.specialised({name: x[0, ...] for name, x in arrays.items()})
        try:
            outputs: dict[str, Column] = dict(chunked.map(arrays, rows, profiler))
        except DeviceError as error:
            self._backends.take_out(chunked.arena.backend.name, error)
            return self._map_alike(arrays, rows, profiler)
        self.used.add(chunked.arena.backend.name)
        if rest is not None:
            known = {**arrays, **outputs}
            outputs = {port.name: known[port.name] for port in rest.graph.inputs}
        return outputs, rest

    @functools.cached_property
    def _lean(self) -> FrozenGraph:
        return self.graph if self._is_rest else without_duplicates(self.graph)

    @functools.cached_property
    def _planned(self) -> Replayer[PlanRequest, tuple[str, Segment]]:
        return Replayer(functools.partial(planned, self._lean, self._backends))

    def _specialise(self, row: Mapping[str, Array]) -> Specialised:
        given = {n: x.copy() if n in self._steering else TensorInfo.of(x) for n, x in row.items()}
        request = PlanRequest(given, tuple(self._names), tuple(self._backends.failed))
        name, segment = self._planned(request)
        arena = self._arenas.setdefault(name, Arena(self._backends[name]))
        wide = functools.partial(in_float32, self._lean, arena.backend, request)
        return Specialised(Chunked(segment.plan, arena, in_float32=wide), self._rest_of(segment))

    def _rest_of(self, segment: Segment) -> Executor | None:
        """Most sizes leave the same rest of the graph, and so share its plans and its tapes."""
        if segment.rest is None:
            return None
        for rest in self._rests:
            if rest._steering == segment.steering and are_alike(rest.graph, segment.rest):
                return rest
        rest = Executor(segment.rest, self._names, self._backends, segment.steering, self._arenas)
        self._rests.add(rest)
        return rest
