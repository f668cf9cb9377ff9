"""A model in this process."""

import contextlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgepool.graph import Model, as_graph
from edgepool.jobs.local import open_stages
from edgepool.jobs.results import as_array
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import InputError, Overflow, ShapeError
from edgepool.ops.graph.aliases import by_port_name
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.graph.schema import decode
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.row_axis import (
    Enter,
    Leave,
    check_names,
    check_shape,
    converted,
    encoded,
    row_form,
)
from edgepool.ops.runtime.backend import Profiler
from edgepool.ops.runtime.executor import CACHED_SHAPES, Executor
from edgepool.ops.runtime.program import Program
from edgepool.ops.runtime.registry import Backends, checked_names
from edgepool.ops.runtime.survey import Survey, survey, survey_assuming
from edgepool.options import JobOptions, Precision

_Signature = tuple[object, ...]


class Session:
    """Runs a model here, on the given backends or on those present. Threads may share it.

    `threads` is for the CPU's kernels, and is all its fast cores by default. `calibration` has
    rows, as `map` takes them, on which `precision` is set and measured.
    """

    def __init__(
        self,
        model: Model,
        backends: str | Iterable[str] | None = None,
        threads: int | None = None,
        precision: Precision = "float32",
        calibration: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._graph = self._float_graph = as_graph(model)
        self._allowed = None if backends is None else checked_names(backends)
        self._backends = Backends(threads)
        self._executors: dict[FrozenGraph, list[Executor]] = {}
        self._row_forms: dict[
            tuple[tuple[np.dtype, int], ...], tuple[Enter, FrozenGraph, Leave]
        ] = {}
        self._small: dict[_Signature, Program] = {}
        self._lock = threading.Lock()
        self.precision: PrecisionReport | None = None
        """What was chosen below float32, and the agreement that was measured."""
        if JobOptions.of(precision=precision).precision != "float32":
            self._narrow(precision, calibration)
        elif calibration is not None:
            raise InputError("calibration is for a precision of float16, int8 or auto. Give one.")
        with contextlib.suppress(ShapeError):  # No usual size fits, so wait for a real one.
            self._partition(self._graph, survey_assuming(self._graph, {}))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._graph.outputs

    @property
    def backends_used(self) -> set[str]:
        """The backends that have run part of the model so far."""
        return {name for stages in self._executors.values() for s in stages for name in s.used}

    def run(
        self, inputs: Mapping[str, ArrayLike], profiler: Profiler | None = None
    ) -> dict[str, Array]:
        """The graph once, in its own shapes. `profiler` is called for each workload executed."""
        key = _signature(inputs)
        if profiler is None and (program := self._small.get(key)):
            try:
                with self._lock:
                    return program.call(inputs)
            except Overflow:
                pass  # The executor computes such a row in float32.
        tensors = self._arrays(inputs)
        for port in self.inputs:
            check_shape(port, tensors[port.name].shape)
            tensors[port.name] = converted(port, tensors[port.name])
        with self._lock:
            if self._graph not in self._executors:
                infos = {name: TensorInfo.of(x) for name, x in tensors.items()}
                self._partition(self._graph, survey(self._graph, infos))
            given = dict(tensors)
            for executor in self._executors[self._graph]:
                tensors.update(executor.run(tensors, profiler))
            if key and all(given.get(name) is x for name, x in inputs.items()):
                self._remember(key, given)
        return {p.name: _own(p, tensors[p.name], p.name in given) for p in self.outputs}

    def map(
        self, inputs: Mapping[str, ArrayLike], profiler: Profiler | None = None
    ) -> dict[str, Array]:
        """Any number of rows along the first axis, each as if it had run alone.

        A quantised model takes floats or its own type, and gives real values.
        An output whose shape differs between rows comes as an array of arrays.
        """
        count = _row_count(arrays := self._arrays(inputs))
        with self._lock:
            enter, graph, leave = self._row_form(arrays)
            batch = enter.apply(Batch(np.arange(count), arrays))
            columns = dict(batch.columns)
            for executor in self._executors[graph]:
                columns.update(executor.map(columns, count, profiler))
        left = leave.apply(batch.with_columns(columns)).columns
        return {p.name: _own(p, as_array(left[p.name]), p.name in arrays) for p in self.outputs}

    def _narrow(self, precision: str, calibration: Mapping[str, ArrayLike] | None) -> None:
        from edgepool.jobs.precision.choosing import Question, choose, narrow_graph
        from edgepool.jobs.precision.sample import sample_in_memory
        from edgepool.jobs.precision.trials import Machine

        graph, sample = self._graph, None
        if calibration is None:
            found = survey_assuming(graph, {})
        else:
            rows = Batch(np.arange(_row_count(arrays := self._arrays(calibration))), arrays)
            infos = {name: TensorInfo(x.dtype, x.shape[1:]) for name, x in arrays.items()}
            enter, found, _ = row_form(graph, infos)
            sample = sample_in_memory(rows, enter)
        machine = Machine(self._allowed, self._backends.threads)
        self.precision, scheme = choose(Question(precision, graph, found, sample, True, machine))
        self._graph = narrow_graph(graph, scheme)

    def _remember(self, key: _Signature, inputs: Mapping[str, Array]) -> None:
        """Lets later inputs like these, which needed no conversion, skip the checks."""
        first, *others = self._executors[self._graph]
        has_words = any(p.schema and p.schema.vocabulary is not None for p in self.outputs)
        program = None if others or has_words else first.small_program(inputs)
        if program and list(program.plan.outputs) == [port.name for port in self.outputs]:
            if len(self._small) >= CACHED_SHAPES:
                self._small.clear()
            self._small[key] = program

    def _arrays(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            names = [port.name for port in self.inputs]
            raise InputError(f"Give the inputs as a dict of arrays, with the keys {names}.")
        check_names(self.inputs, inputs := by_port_name(self.inputs, inputs))
        try:
            return {port.name: encoded(port, np.asarray(inputs[port.name])) for port in self.inputs}
        except ValueError as error:
            raise InputError(f"An input is not an array of one shape: {error}") from None

    def _row_form(self, arrays: Mapping[str, Array]) -> tuple[Enter, FrozenGraph, Leave]:
        key = tuple((x.dtype, x.ndim) for x in arrays.values())
        if key not in self._row_forms:
            rows = {name: TensorInfo(x.dtype, x.shape[1:]) for name, x in arrays.items()}
            types = {name: x.dtype for name, x in arrays.items()}
            graph = with_real_values(self._float_graph, types)
            enter, found, leave = row_form(graph, rows)
            if self._graph is not self._float_graph:  # Its checks hide which outputs have a batch.
                graph = with_real_values(self._graph, types)
                found = survey(graph, {p.name: found.tensors[p.name] for p in graph.inputs})
            if graph not in self._executors:
                self._partition(graph, found)
            self._row_forms[key] = enter, graph, leave
        return self._row_forms[key]

    def _partition(self, graph: FrozenGraph, found: Survey) -> None:
        runners = open_stages(graph, found, self._allowed, "auto", self._backends)
        self._executors[graph] = [runner.executor for runner in runners]


def _row_count(arrays: Mapping[str, Array]) -> int:
    counts = {name: len(x) if x.ndim else 0 for name, x in arrays.items()}
    if len(set(counts.values())) != 1 or not (count := min(counts.values())):
        raise InputError(f"Every input needs the same number of rows, from 1, not {counts}.")
    return count


def _signature(inputs: Any) -> _Signature:
    """Empty unless the inputs are a dict of arrays."""
    signature: _Signature = ()
    for name, x in inputs.items() if type(inputs) is dict else ():
        if type(x) is not np.ndarray:
            return ()
        signature += name, x.dtype, x.shape
    return signature


def _own(port: Port, array: Array, is_input: bool) -> Array:
    if port.schema and port.schema.vocabulary is not None:
        return decode(port.schema.vocabulary, array)
    return array.copy() if is_input else array
