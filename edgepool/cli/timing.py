"""Times a model in this process, on made-up rows."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.backend import Event
from edgepool.ops.runtime.registry import checked_names
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.session import Session

_SECONDS_A_CALL = 0.3
_MOST_INPUT_BYTES = 2**25


def measure(
    graph: FrozenGraph,
    known: Mapping[str, TensorInfo],
    backends: str | None,
    threads: int | None,
    batch_size: int | None,
    seconds: float,
) -> dict[str, Any]:
    """Each workload's figures are for one row. A fused one has the id of one of its nodes."""
    tensors = survey_assuming(graph, known).tensors
    infos = {port.name: tensors[port.name] for port in graph.inputs}
    session, row = Session(graph, backends, threads), _made_up(infos, 1)
    latency = _median_seconds(lambda: session.map(row), seconds / 6)
    fitting = _MOST_INPUT_BYTES // max(sum(x.nbytes for x in row.values()), 1)
    count = batch_size or max(min(int(_SECONDS_A_CALL / latency), fitting), 1)
    rows = _made_up(infos, count)
    rate = count / _median_seconds(lambda: session.map(rows), seconds * 2 / 3)
    events: list[Event] = []
    session.map(rows, events.append)
    spent: dict[tuple[str, str, str], float] = {}
    work: Counter[tuple[str, str, str]] = Counter()
    for event in events:
        spent[event[:3]] = spent.get(event[:3], 0) + event.seconds / count
        work[event[:3]] += event.multiplications
    workloads = [
        dict(
            zip(Event._fields, key, strict=False), seconds=each, multiplications=work[key] // count
        )
        for key, each in spent.items()
    ]
    return {
        "inputs": {name: list(info.shape) for name, info in infos.items()},
        "batch_size": count,
        "rows_per_second": rate,
        "latency_seconds": latency,
        "workloads": workloads,
    }


def compare(
    graph: FrozenGraph,
    known: Mapping[str, TensorInfo],
    precisions: Sequence[str],
    backends: str | None,
    *how: Any,
) -> dict[str, Any]:
    """`measure` at the fastest of `precisions`, with the speed of each beside float32's."""
    from edgepool.jobs.precision.trials import Machine

    has_float16 = Machine(checked_names(backends) if backends else None, 1).has_float16
    names = [x for x in dict.fromkeys(["float32", *precisions]) if x != "float16" or has_float16]
    found = {
        x: measure(in_precision_on_noise(graph, known, x), known, backends, *how) for x in names
    }
    rates = {name: timings["rows_per_second"] for name, timings in found.items()}
    speeds = dict.fromkeys(["float32", *precisions]) | {
        name: {
            "rows_per_second": rate,
            "latency_seconds": found[name]["latency_seconds"],
            "speed_up": rate / rates["float32"],
        }
        for name, rate in rates.items()
    }
    fastest = max((x for x in precisions if x in rates), key=rates.__getitem__, default="float32")
    return {**found[fastest], "precision": fastest, "precisions": speeds}


def in_precision_on_noise(
    graph: FrozenGraph, known: Mapping[str, TensorInfo], precision: str
) -> FrozenGraph:
    """It has the work of a graph that real rows calibrated, but not its answers."""
    if precision != "int8":
        return replace(graph, float16=True) if precision == "float16" else graph
    from edgepool.jobs.precision.search import calibrated
    from edgepool.jobs.precision.trials import Machine
    from edgepool.ops.quantiser.applying import narrowed_graph
    from edgepool.ops.quantiser.structure import structure

    survey = survey_assuming(graph, known)
    infos = {port.name: survey.tensors[port.name] for port in graph.inputs}
    stacked = {name: TensorInfo(dtype, (1, *shape)) for name, (dtype, shape) in infos.items()}
    rows, found = Batch(np.arange(2), _made_up(stacked, 2)), structure(graph, survey)
    if not (calibration := calibrated(graph, found, Machine(None, None), rows)):
        raise InputError("The model gives no finite values on noise, which int8's scales need.")
    return narrowed_graph(graph, calibration.scheme(found.work))


def _made_up(infos: Mapping[str, TensorInfo], count: int) -> dict[str, Array]:
    """Noise for floats, and ones for the rest, which are valid as indices and as masks."""
    rng = np.random.default_rng(0)
    shapes = {name: (count, *info.shape[1:]) for name, info in infos.items()}
    return {
        name: (
            rng.random(shapes[name], np.float32)
            if dtype.kind == "f"
            else np.ones(shapes[name], dtype)
        ).astype(dtype)
        for name, (dtype, _) in infos.items()
    }


def _median_seconds(work: Callable[[], object], budget: float) -> float:
    """The first call, which may compile, is not counted."""
    work()
    times: list[float] = []
    while sum(times) < budget or not times:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
