"""A stage is what one task runs on one batch."""

import contextlib
import math
import time
from collections.abc import Sequence

import numpy as np

from edgepool.ops.errors import DeviceError, RowError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import PASSING, Batch, RowStep, in_halves
from edgepool.ops.rows.children import (
    CHILDREN,
    Splitter,
    joined_parents,
    map_children,
    map_within,
    nested_children,
)
from edgepool.ops.rows.decode import with_resizer
from edgepool.ops.rows.state import InTurn, state_names
from edgepool.ops.rows.team import apply_steps
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.cores import default_threads
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import DEVICE, Backends
from edgepool.ops.wire import travels


@travels
@immutable(eq=False)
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
    """Runs a stage on the first of `names` that takes the shapes at hand.

    Threads may call `run` at once. They take turns only on the graph, so that one batch is decoded
    while another is computed. `pace` is the fewest seconds that the graph has taken for a row, and
    `is_backed_up` says whether the last batch had to wait for its turn.
    """

    def __init__(self, stage: Stage, names: Sequence[str], backends: Backends) -> None:
        self.stage = stage
        self.executor = Executor(stage.graph, names, backends)
        self.backends, self.threads = backends, backends.threads or default_threads()
        self.pace, self.is_backed_up = math.inf, True
        self._first_choice = names[0]

    @property
    def is_on_device(self) -> bool:
        return self._first_choice == DEVICE and DEVICE not in self.backends.failed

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
        before = self.stage.before
        if before and self._first_choice != DEVICE:
            before = with_resizer(before, self.backends[self._first_choice].resizer)
        batch = apply_steps(before, batch, self.threads, self.is_on_device)
        if len(batch):
            batch = in_halves(lambda x: self._compute(x, profiler), batch, (RowError, ShapeError))
        return apply_steps(self.stage.after, batch, self.threads, self.is_on_device)

    def _in_turn(self, parent: Batch, splitter: Splitter, profiler: Profiler | None) -> Batch:
        """For a model with state, whose graph is never cut into stages."""
        model = InTurn(self.executor, parent)

        def process(batch: Batch) -> Batch:
            batch = apply_steps(self.stage.before, batch)
            with self.backends.turn:
                batch = batch.with_columns(model.map(batch.columns, len(batch), profiler))
            return apply_steps(self.stage.after, batch)

        try:
            done = map_children(parent, splitter.children, process)
        except (RowError, ShapeError) as error:
            return parent.failing({0: str(error)})
        return done.with_columns({**done.columns, **model.state}) if len(done) else done

    def _compute(self, batch: Batch, profiler: Profiler | None) -> Batch:
        with contextlib.ExitStack() as held:
            if self.is_on_device and self.backends.works(DEVICE):
                given = (batch.columns[port.name] for port in self.stage.graph.inputs)
                arrays = [column for column in given if isinstance(column, np.ndarray)]
                with contextlib.suppress(DeviceError):  # Another batch may just have lost it.
                    held.enter_context(self.backends[DEVICE].sent_ahead(arrays))
            asked = time.perf_counter()
            held.enter_context(self.backends.turn)
            start = time.perf_counter()
            columns = {**batch.columns, **self.executor.map(batch.columns, len(batch), profiler)}
            seconds = time.perf_counter() - start
            self.pace = min(self.pace, seconds / len(batch))
            self.is_backed_up = start - asked > seconds / 10
        passing = (name for name in columns if name.startswith(PASSING))
        return batch.with_columns({name: columns[name] for name in (*self.stage.keeps, *passing)})
