"""Holds a backend against `reference` on this board, and measures its speed."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import Unsupported
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.rounding import weight_bits
from edgepool.ops.quantiser.statistics import gathered, observing
from edgepool.ops.quantiser.structure import structure
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import DEVICE, Backends
from edgepool.ops.runtime.survey import survey_assuming

_ROWS, _SIDE, _CHANNELS, _CLASSES = 4, 28, 64, 10
_MULTIPLICATIONS = _ROWS * _SIDE**2 * _CHANNELS * (2 * _CHANNELS + 9)
_LARGE_GPU_SPEED = 2e10
"""A GPU this fast spends the small network's time on launches, so it is timed on a wide one too."""
_WIDE_CHANNELS = 1024
_WIDE_MULTIPLICATIONS = _ROWS * _SIDE**2 * _WIDE_CHANNELS * (_CHANNELS + 3 * _WIDE_CHANNELS)
_TIMED_RUNS = 5
_TOLERANCE = 1e-4


def checked_speed(name: str, backends: Backends) -> float:
    """Multiplications a second on a small network. Raises if the backend's answer is wrong."""
    graph, rows = _network_and_rows()
    executor = Executor(graph, [name], backends)
    found = np.asarray(executor.map({"x": rows}, _ROWS)["y"])[0]
    wanted = Executor(graph, ["reference"], backends).run({"x": rows[0]})["y"]
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    if not error <= _TOLERANCE:
        raise Unsupported(f"its answers differ from reference's by {error:.1e} in the self-test")
    speed = _MULTIPLICATIONS / _seconds([executor], rows)[0]
    if name != DEVICE or speed < _LARGE_GPU_SPEED:
        return speed
    wide = Executor(_wide_network(), [name], backends)
    return max(speed, _WIDE_MULTIPLICATIONS / _seconds([wide], rows)[0])


def speed_ups(name: str, backends: Backends) -> dict[str, float]:
    """How many times faster than in float32 that network runs in each precision that there is."""
    graph, rows = _network_and_rows()
    found = structure(graph, survey_assuming(graph, {}))
    seen = Executor(observing(graph, found), ["reference"], backends).map({"x": rows}, _ROWS)
    bits = weight_bits([instruction_set().name] if name == "neon" else [])
    scheme = Calibration(graph, found, gathered(seen), bits).scheme(found.work)
    graphs = {"int8": narrowed_graph(graph, scheme)}
    if backends[name].has_float16:
        graphs["float16"] = replace(graph, float16=True)
    exact, *others = _seconds(
        [Executor(x, [name], backends) for x in (graph, *graphs.values())], rows
    )
    return {precision: exact / seconds for precision, seconds in zip(graphs, others, strict=True)}


def _seconds(executors: Sequence[Executor], rows: Array) -> list[float]:
    """The best time of each. They take turns, since a board's clock changes as it warms."""
    best = [math.inf] * len(executors)
    for _ in range(_TIMED_RUNS):
        for place, executor in enumerate(executors):
            start = time.perf_counter()
            executor.map({"x": rows}, _ROWS)
            best[place] = min(best[place], time.perf_counter() - start)
    return best


def _wide_network() -> FrozenGraph:
    builder, random = GraphBuilder(), np.random.default_rng(0)
    x = builder.input(Port("x", "float32", (1, _CHANNELS, _SIDE, _SIDE)))
    for inputs in (_CHANNELS, *[_WIDE_CHANNELS] * 3):
        weights = random.standard_normal((_WIDE_CHANNELS, inputs, 1, 1), np.float32) / inputs
        (x,) = builder.add(layers.Convolution(), [x, weights], "Convolution")
    (x,) = builder.add(layers.Reduce("Mean", (2, 3), False), [x], "Reduce")
    builder.rename(x, "y", fresh=True)
    return builder.graph([Port("y")])


def _network_and_rows() -> tuple[FrozenGraph, Array]:
    """A separable block and a classifier, so its kernels are those that most models need anyway."""
    builder, random = GraphBuilder(), np.random.default_rng(0)
    x = builder.input(Port("x", "float32", (1, _CHANNELS, _SIDE, _SIDE)))
    pointwise = (_CHANNELS, _CHANNELS, 1, 1)
    for layer, shape in (
        (layers.Convolution(activation=layers.Activation("ReLu")), pointwise),
        (layers.Convolution(groups=_CHANNELS), (_CHANNELS, 1, 3, 3)),
        (layers.Convolution(), pointwise),
        (layers.Reduce("Mean", (2, 3), False), None),
        (layers.MatMul(), (_CHANNELS, _CLASSES)),
    ):
        weights = [random.standard_normal(shape, np.float32)] if shape else []
        (x,) = builder.add(layer, [x, *weights], type(layer).__name__)
    builder.rename(x, "y", fresh=True)
    rows = random.standard_normal((_ROWS, 1, _CHANNELS, _SIDE, _SIDE), np.float32)
    return builder.graph([Port("y")]), rows
