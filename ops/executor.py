"""Runs a graph on a backend, specialising it for each shape that arrives."""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from edgepool.ops.arena import Arena
from edgepool.ops.backend import Profiler
from edgepool.ops.backends import Backends, backend_class
from edgepool.ops.batch import Column, joined_rows, take
from edgepool.ops.batching import batched, most_rows
from edgepool.ops.errors import DeviceError, Unsupported
from edgepool.ops.graph import Graph
from edgepool.ops.plan import Plan
from edgepool.ops.program import Program
from edgepool.ops.specialise import specialise
from edgepool.ops.tensor import Array, TensorInfo

T = TypeVar("T")
CACHED_SHAPES = 32
CACHED_BATCH_SIZES = 4


class _Recent(Generic[T]):
    """A bounded cache. It evicts after making, so that what two entries share is made once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._entries:
            self._entries[key] = make()
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]


class Executor:
    """`names` are the backends allowed. Each plan runs on the first that takes all of it."""

    def __init__(
        self,
        graph: Graph,
        names: Sequence[str],
        backends: Backends,
        steering: frozenset[str] = frozenset(),
        arenas: dict[str, Arena] | None = None,
    ) -> None:
        self.graph = graph
        self.used: set[str] = set()
        self._names = names
        self._backends = backends
        self._steering = steering
        self._arenas = {} if arenas is None else arenas
        self._specialised: _Recent[Specialised] = _Recent(CACHED_SHAPES)
        self._lock = threading.Lock()

    def run(
        self, inputs: Mapping[str, Array], profiler: Profiler | None = None
    ) -> dict[str, Array]:
        """The graph once."""
        columns = {port.name: inputs[port.name][np.newaxis] for port in self.graph.inputs}
        return {name: np.asarray(c[0]) for name, c in self.map(columns, 1, profiler).items()}

    def map(
        self, columns: Mapping[str, Column], rows: int, profiler: Profiler | None = None
    ) -> dict[str, Column]:
        """The graph once for each of `rows` entries of the columns, with at least one entry.

        Rows that agree in shape run together. An output whose shape varies comes as a list.
        """
        columns = {port.name: columns[port.name] for port in self.graph.inputs}
        with self._lock:
            if not self._steering and all(isinstance(c, np.ndarray) for c in columns.values()):
                return self._map_alike(columns, rows, profiler)
            groups: defaultdict[Hashable, list[int]] = defaultdict(list)
            for row in range(rows):
                groups[self._key({name: c[row] for name, c in columns.items()})].append(row)
            parts = [
                self._map_alike(
                    {n: take(c, group) for n, c in columns.items()}, len(group), profiler
                )
                for group in groups.values()
            ]
        order = np.argsort(np.concatenate(list(groups.values())))
        return {name: take(joined_rows([part[name] for part in parts]), order) for name in parts[0]}

    def specialised(self, row: Mapping[str, Array]) -> Specialised:
        """The graph at the shapes of one run's inputs."""
        key = self._key(row), len(self._backends.failed)
        return self._specialised.get(key, lambda: self._specialise(row))

    def _key(self, row: Mapping[str, Array]) -> Hashable:
        steering = tuple(x.tobytes() for name, x in row.items() if name in self._steering)
        return tuple((x.dtype, x.shape) for x in row.values()), steering

    def _map_alike(
        self, columns: Mapping[str, Column], rows: int, profiler: Profiler | None
    ) -> dict[str, Column]:
        arrays = {name: np.asarray(column) for name, column in columns.items()}
        specialised = self.specialised({name: x[0, ...] for name, x in arrays.items()})
        try:
            outputs: dict[str, Column] = dict(specialised.map(arrays, rows, profiler))
        except DeviceError as error:
            self._backends.take_out(specialised.arena.backend.name, error)
            return self._map_alike(arrays, rows, profiler)
        self.used.add(specialised.arena.backend.name)
        if specialised.rest is not None:
            outputs = specialised.rest.map(outputs, rows, profiler)
            self.used |= specialised.rest.used
        return outputs

    def _specialise(self, row: Mapping[str, Array]) -> Specialised:
        segment = specialise(
            self.graph,
            {n: x.copy() if n in self._steering else TensorInfo.of(x) for n, x in row.items()},
        )
        name = self._capable(segment.plan)
        arena = self._arenas.setdefault(name, Arena(self._backends[name]))
        rest = None
        if segment.rest is not None:
            rest = Executor(
                segment.rest, self._names, self._backends, segment.steering, self._arenas
            )
        return Specialised(arena.backend.fuse(segment.plan), arena, rest)

    def _capable(self, plan: Plan) -> str:
        refusals = []
        for name in self._names:
            validate = backend_class(name).validate
            refused = next(((s.id, why) for s in plan.steps if (why := validate(s))), None)
            if refused is not None:
                refusals.append(f"{name} refuses {refused[0]!r}: {refused[1]}")
            elif self._backends.works(name):
                return name
        if failures := [why for name, why in self._backends.failed.items() if name in self._names]:
            raise DeviceError(f"{failures[0]} Allow another backend too, such as neon.")
        raise Unsupported(f"{'; '.join(refusals)}. Allow another backend, such as reference.")


class Specialised:
    """A graph at the shapes of one row, with a program for each number of rows met lately."""

    def __init__(self, plan: Plan, arena: Arena, rest: Executor | None) -> None:
        self.plan = plan
        self.arena = arena
        self.rest = rest
        self._batch_rows = 0
        self._programs: _Recent[Program] = _Recent(CACHED_BATCH_SIZES)

    @property
    def batch_rows(self) -> int:
        if not self._batch_rows:
            self._batch_rows = min(self.arena.backend.batch_rows(self.plan), most_rows(self.plan))
        return self._batch_rows

    def program(self, rows: int) -> Program:
        return self._programs.get(
            rows, lambda: Program(batched(self.plan, rows) if rows > 1 else self.plan, self.arena)
        )

    def map(
        self, inputs: Mapping[str, Array], rows: int, profiler: Profiler | None
    ) -> dict[str, Array]:
        outputs = {n: np.empty((rows, *x.shape), x.dtype) for n, x in self.plan.outputs.items()}
        parts = -(-rows // self.batch_rows) if rows > 1 else 1
        size = -(-rows // parts)
        batches = []
        for start in range(0, rows, size):
            # The last part reaches back a little if that saves making a program of its own.
            spare = start + size - rows
            start -= spare if 0 < spare <= rows // 32 else 0
            part = slice(start, start + size)
            given = {name: inputs[name][part] for name in self.plan.inputs}
            batches.append((part, min(size, rows - start), given))
        for index, (part, count, given) in enumerate(batches, 1):
            upcoming = batches[index][2] if index < len(batches) else None
            wanted = {name: x[part] for name, x in outputs.items()}
            self.program(count).run(given, wanted, profiler, upcoming)
        return outputs
