"""Stands in for a pool's boards, where they are not like this machine."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from edgepool.inputs.source import Source
from edgepool.jobs.engine import Engine
from edgepool.jobs.precision.trials import Machine, TrialGraph
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import PASSING, Batch
from edgepool.ops.rows.pipeline import ResultForm, RowPipeline
from edgepool.ops.runtime.registry import NAMES, checked_names
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.options import RunOptions
from edgepool.scheduler.planning.fleet import Need, Needs, Slot
from edgepool.scheduler.planning.placement import place, pool_speed
from edgepool.scheduler.planning.routing import capable

_ROWS_A_TASK = 4
"""So few that a trial spreads over the boards, as the job will."""


def machine_for(engine: Engine, options: RunOptions) -> Machine:
    named = checked_names(options.backends) if options.backends else None
    here = Machine(named, options.threads)
    if (slots := engine.other_machines()) is None:
        return here
    tagged = list(filter(Needs((), options.require).admits, slots))
    return _Boards(engine, options, capable(Need(named or NAMES), tagged))


class _Boards(Machine):
    """8-bit products give the same sums everywhere, so they are tried here. The boards' own
    measurements say what they gain. float16 is tried on the pool, unless this machine has it."""

    name = "the pool"
    may_gain_float16 = True

    def __init__(self, engine: Engine, options: RunOptions, slots: Sequence[Slot]) -> None:
        super().__init__(None, options.threads)
        self._engine, self._slots = engine, slots
        self._allowed = checked_names(options.backends or NAMES)
        self._options = RunOptions(
            backends=options.backends,
            require=options.require,
            priority=options.priority,
            batch_size=_ROWS_A_TASK,
        )

    @property
    def kinds(self) -> tuple[str, ...]:
        backends = {Need(self._allowed).backend_on(slot) or "" for slot in self._slots}
        sets = {slot.board.get("instruction_set") or "" for slot in self._slots}
        return (*sorted(backends), *sorted(sets)) or super().kinds

    @property
    def has_float16(self) -> bool:
        return any("float16" in Need(self._allowed).speed_ups_on(slot) for slot in self._slots)

    def open(self, graph: FrozenGraph, like: Batch) -> TrialGraph:
        trial = super().open(graph, like)
        if not graph.float16 or super().has_float16:
            return trial
        return trial._replace(run=lambda rows: self._on_pool(trial, rows))

    def speed_up(self, exact: TrialGraph, other: TrialGraph, rows: Batch) -> float:
        if self.kinds == super().kinds:
            return super().speed_up(exact, other, rows)
        return self._seconds(exact) / self._seconds(other)

    def losses(self, exact: TrialGraph, other: TrialGraph, rows: Batch) -> dict[str, float]:
        return super().losses(exact, other, rows) if self.kinds == super().kinds else {}

    def _seconds(self, trial: TrialGraph) -> float:
        _, stages = place(trial.graph, trial.survey, self._allowed, "auto", self._slots)
        return sum(x.need.work / max(pool_speed(x.need, self._slots), 1) for x in stages)

    def _on_pool(self, trial: TrialGraph, rows: Batch) -> Batch:
        form = ResultForm(tuple(port.name for port in trial.graph.outputs))
        pipeline = RowPipeline("float16 trial", trial.graph, trial.survey, (), (), form)
        source = _SampleSource(rows, [port.name for port in trial.graph.inputs])
        run = self._engine.start(JobRequest(pipeline, source, self._options))
        with contextlib.closing(run.batches()) as batches:
            done = Batch.join(list(batches))
        ordered = done.only(np.unique(done.rows, return_index=True)[1])
        given = rows.only(ordered.rows)
        passing = {name: x for name, x in given.columns.items() if name.startswith(PASSING)}
        return Batch(given.rows, {**ordered.columns, **passing}, done.failures)


class _SampleSource(Source):
    fingerprint = ""

    def __init__(self, rows: Batch, names: Sequence[str]) -> None:
        self._rows = Batch(np.arange(len(rows)), {name: rows.columns[name] for name in names})
        self.count, self.row_bytes = len(rows), self._rows.nbytes // len(rows)

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        yield self._rows
