"""Runs a model whose outputs include the state that it takes with its next input.

The graph's output `STATE + name` is the next value of its input `name`. A parent has a column of
that name too: it may bring the state before its first child, and leaves with the last one.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.columns import Column, joined_rows
from edgepool.ops.runtime.executor import Executor

STATE = "_state."


def state_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(STATE)]


def first_state(graph: FrozenGraph) -> dict[str, Array]:
    """Zeros, as at the start of a recording. It is empty if the model has no state."""
    names = state_names(port.name for port in graph.outputs)
    return {STATE + port.name: zeros(port) for port in graph.inputs if STATE + port.name in names}


def zeros(port: Port) -> Array:
    shape = [n if isinstance(n, int) else 1 for n in port.dims or ()]
    return np.zeros(shape, port.dtype or np.float32)


class InTurn:
    """Stands in for the executor, for the children of one parent."""

    def __init__(self, executor: Executor, parent: Batch) -> None:
        self._executor = executor
        first = first_state(executor.graph)
        self.state = {name: parent.columns.get(name, x[np.newaxis]) for name, x in first.items()}

    def map(
        self, columns: Mapping[str, Column], rows: int, profiler: Profiler | None
    ) -> dict[str, Column]:
        results = []
        for row in range(rows):
            given = {name: column[row : row + 1] for name, column in columns.items()}
            given |= {name.removeprefix(STATE): value for name, value in self.state.items()}
            results.append(result := self._executor.map(given, 1, profiler))
            self.state = {name: np.asarray(result.pop(name)) for name in self.state}
        return {name: joined_rows([result[name] for result in results]) for name in results[0]}
