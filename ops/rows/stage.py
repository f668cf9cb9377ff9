"""A stage is what one task runs on one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgepool.ops.errors import RowError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import PASSING, Batch, RowStep, apply_step
from edgepool.ops.rows.children import (
    CHILDREN,
    Splitter,
    joined_parents,
    map_children,
    map_within,
    nested_children,
)
from edgepool.ops.rows.state import InTurn, state_names
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.cores import default_threads
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.wire import travels


@travels
@dataclass(frozen=True, eq=False)
class Stage:
    """A section of a model, between row steps.

    `backends` are those that take all of it, best first. `keeps` names the columns that later
    stages or the result need, whether the graph gives them or they only pass by. A second
    model's stage works on the children `within` a column.
    """

    graph: FrozenGraph
    backends: tuple[str, ...]
    keeps: tuple[str, ...]
    before: tuple[RowStep, ...] = ()
    after: tuple[RowStep, ...] = ()
    splitter: Splitter | None = None
    within: str = ""

    @property
    def node_ids(self) -> list[str]:
        return [node.id for node in self.graph.data_nodes]


class StageRunner:
    """Runs a stage on the first of `names` that takes the shapes at hand."""

    def __init__(self, stage: Stage, names: Sequence[str], backends: Backends) -> None:
        self.stage = stage
        self.executor = Executor(stage.graph, names, backends)
        self._threads = backends.threads or default_threads()

    def run(self, batch: Batch, profiler: Profiler | None = None) -> Batch:
        """Runs the row steps and the graph. A row that cannot be computed fails alone."""
        if (splitter := self.stage.splitter) and state_names(self.stage.keeps):
            parents = [batch.part(at, at + 1) for at in range(len(batch))]
            done = [self._in_turn(parent, splitter, profiler) for parent in parents]
            return joined_parents([*done, batch.only_failures()])
        if splitter:
            return map_children(batch, splitter.children, lambda x: self._run(x, profiler))
        if CHILDREN in batch.columns:
            return map_children(batch, nested_children, lambda x: self._run(x, profiler))
        return self._run(batch, profiler)

    def _run(self, batch: Batch, profiler: Profiler | None) -> Batch:
        if self.stage.within and len(batch):
            return map_within(batch, self.stage.within, lambda x: self._run_rows(x, profiler))
        return self._run_rows(batch, profiler)

    def _run_rows(self, batch: Batch, profiler: Profiler | None) -> Batch:
        batch = apply_steps(self.stage.before, batch, self._threads)
        batch = self._compute(batch, profiler) if len(batch) else batch
        return apply_steps(self.stage.after, batch, self._threads)

    def _in_turn(self, parent: Batch, splitter: Splitter, profiler: Profiler | None) -> Batch:
        """For a model with state, whose graph is never cut into stages."""
        model = InTurn(self.executor, parent)

        def process(batch: Batch) -> Batch:
            batch = apply_steps(self.stage.before, batch)
            batch = batch.with_columns(model.map(batch.columns, len(batch), profiler))
            return apply_steps(self.stage.after, batch)

        try:
            done = map_children(parent, splitter.children, process)
        except (RowError, ShapeError) as error:
            return parent.failing({0: str(error)})
        return done.with_columns({**done.columns, **model.state}) if len(done) else done

    def _compute(self, batch: Batch, profiler: Profiler | None) -> Batch:
        try:
            columns = {**batch.columns, **self.executor.map(batch.columns, len(batch), profiler)}
        except (RowError, ShapeError) as error:
            if len(batch) == 1:
                return batch.failing({0: str(error)})
            positions = range(len(batch))
            halves = positions[: len(batch) // 2], positions[len(batch) // 2 :]
            parts = [self._compute(batch.only(half), profiler) for half in halves]
            return Batch.join([*parts, batch.only_failures()])
        passing = (name for name in columns if name.startswith(PASSING))
        return batch.with_columns({name: columns[name] for name in (*self.stage.keeps, *passing)})


def apply_steps(steps: Sequence[RowStep], batch: Batch, threads: int = 1) -> Batch:
    for step in steps:
        batch = apply_step(step, batch, threads)
    return batch
