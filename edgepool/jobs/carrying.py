"""Carries a model's state from each piece of a recording to the next, on any engine.

The job runs in waves. Each holds the next piece of several recordings, with the state that the
piece before it left. A journal keeps that state with the piece's results.
"""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgepool.inputs.source import OPEN_FILES, Source
from edgepool.jobs.engine import Engine, Run
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.state import first_state
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.planning.fleet import add_tasks


def started(
    engine: Engine,
    request: JobRequest,
    skip: Array | None = None,
    key: tuple[str, ...] | None = None,
    saved: Iterable[Batch] = (),
) -> Run:
    """`Engine.start` for any model. `saved` has the results of the rows that `skip` marks."""
    if first_state(request.pipeline.graph):
        return _Waves(engine, request, skip, saved)
    return engine.start(request, skip, key)


class _Waves:
    """A recording starts from zeros, and so does a piece after one that failed."""

    def __init__(
        self, engine: Engine, request: JobRequest, skip: Array | None, saved: Iterable[Batch]
    ) -> None:
        source = request.source
        assert isinstance(source, Source)
        assert source.follows is not None
        self._engine, self._source, self._request = engine, source, request
        self._follows = source.follows
        self._is_followed = np.append(source.follows[1:], False)
        self._done = np.zeros(source.count, bool) if skip is None else skip.copy()
        self._zeros = first_state(request.pipeline.graph)
        self._states: dict[int, Mapping[str, Array]] = {}
        self._summary: dict[str, Any] = {"job": None, "tasks": 0, "workers": {}}
        for batch in saved:
            self._keep_states(batch)

    def batches(self) -> Generator[Batch, None, None]:
        request = replace(self._request, source=_WithState(self._source, self._state))
        while not self._done.all():
            run = self._engine.start(request, ~self._wave())
            with contextlib.closing(run.batches()) as batches:
                for batch in batches:
                    for row in (*batch.rows.tolist(), *batch.failures):
                        self._done[row] = True
                        self._states.pop(row, None)
                    self._keep_states(batch)
                    yield batch
            self._count(run.summary())

    def summary(self) -> Mapping[str, Any]:
        return self._summary

    def _wave(self) -> Array:
        """Marks the rows that can run, as far as their files can stay open."""
        ready = ~self._done & (~self._follows | np.roll(self._done, 1))
        is_long = self._follows | self._is_followed
        return np.asarray(ready & (np.cumsum(ready & is_long) <= OPEN_FILES))

    def _state(self, row: int) -> Mapping[str, Array]:
        return self._states.get(row, self._zeros)

    def _keep_states(self, batch: Batch) -> None:
        for at, row in enumerate(batch.rows.tolist()):
            if self._is_followed[row] and not self._done[row + 1]:
                self._states[row + 1] = {name: batch.columns[name][at] for name in self._zeros}

    def _count(self, wave: Mapping[str, Any]) -> None:
        total = self._summary
        total.update(job=wave["job"], tasks=total["tasks"] + wave["tasks"])
        for name, worker in wave["workers"].items():
            add_tasks(total["workers"], name, worker["tasks"], worker["backends"])


class _WithState:
    """A source whose rows also have the state that they start from."""

    def __init__(self, source: Source, state: Callable[[int], Mapping[str, Array]]) -> None:
        self._source, self._state = source, state
        self.count, self.row_bytes, self.notes = source.count, source.row_bytes, source.notes
        self.children = source.children

    def ids(self) -> Iterator[str | int] | None:
        return self._source.ids()

    def batches(self, size: Callable[[], int], skip: Array | None) -> Iterator[Batch]:
        for batch in self._source.batches(size, skip):
            states = [self._state(row) for row in batch.rows.tolist()]
            names = states[0] if states else ()
            columns = {name: np.stack([state[name] for state in states]) for name in names}
            yield batch.with_columns({**batch.columns, **columns})
