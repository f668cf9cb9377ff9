"""Sends a row that the sample's ranges do not fit through the float graph."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import FLOAT32, Array
from edgepool.ops.graph.control import If
from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.graph.passes.rewriting import Upstream
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.scheme import LEVELS, Limits, Scheme
from edgepool.ops.quantiser.structure import runs
from edgepool.ops.runtime.columns import Column

_WATCHED_RUNS = 3
_CLIPPED_SHARE = 0.002
"""A row is unusual if more of a tensor's values than this are at the ends of their grid."""

_OVERSHOOT = 0.25
"""A float input may have spikes, so no value may leave its grid by more than this share of it."""

_SPIKE = 2
"""A spike is further from the usual values than so many times their range."""

_FAINT, _MANY_CHANNELS = 0.4, 0.1
_NO_LIMIT = 2 * LEVELS


def with_limits(calibration: Calibration, scheme: Scheme, sample: Mapping[str, Column]) -> Scheme:
    """`sample` has the rows of each input that the calibration was made on."""
    graph, limits = calibration.graph, _for_convolutions(calibration, scheme)
    if entries(graph, scheme.products).keys() - {x.id for x in calibration.structure.convolutions}:
        for port in graph.inputs:
            if np.asarray(sample[port.name][0]).dtype.kind == "f":
                limits.setdefault(port.name, _of_input(sample[port.name]))
    return replace(scheme, limits=limits)


def _of_input(rows: Column) -> Limits:
    """A matrix product clips nothing, but a spike leaves no levels for the rest of its row."""
    if isinstance(rows, np.ndarray) and rows.shape[-1] == rows[0].size:
        ends = [rows.reshape(len(rows), -1)] * 2  # Each column of a table has its own range.
    else:
        ends = [np.array([[end(x, initial=0)] for x in rows]) for end in (np.min, np.max)]
    low, high = (
        np.quantile(np.nan_to_num(x), q, axis=0) for x, q in zip(ends, (0.1, 0.9), strict=True)
    )
    width = high - low
    width = np.where(width > 0, width, np.median(width[width > 0]) if width.any() else 1)
    return Limits(low - _SPIKE * width, high + _SPIKE * width, -1)


def _for_convolutions(calibration: Calibration, scheme: Scheme) -> dict[str, Limits]:
    """Watches where float inputs enter 8 bits, and a few tensors further on.

    Those are the smallest in their part of the graph, which lie between its fused blocks.
    """
    found = calibration.structure
    chosen = [node for node in found.convolutions if node.id in scheme.products]
    if not (read := list(dict.fromkeys(node.inputs[0] for node in chosen))):
        return {}
    parts = runs(read[1:], _WATCHED_RUNS)
    smallest = (min(run, key=lambda x: np.prod(found.shapes[x])) for run in parts)
    limits = {name: _of_levels(calibration, scheme, name) for name in (read[0], *smallest)}
    for name in entries(calibration.graph, {node.id for node in chosen}).values():
        grid, spare = scheme.grids[name], _OVERSHOOT * LEVELS
        low, high = ((x - grid.zero) * grid.steps for x in (-spare, LEVELS + spare))
        limits[name] = Limits(low, high, grid.axis)
    limits[read[0]] = _with_spread(calibration, scheme, read[0], limits[read[0]])
    return limits


def entries(graph: FrozenGraph, ids: Collection[str]) -> dict[str, str]:
    """The input of each of these nodes that a float input reaches without passing another."""
    entering = {port.name for port in graph.inputs if "float" in (port.dtype or "float")}
    later, found = set[str](), {}
    for node in graph.data_nodes:
        if node.id in ids and node.inputs[0] in entering:
            found[node.id] = node.inputs[0]
        if node.id in ids or not later.isdisjoint(node.inputs):
            later.update(node.outputs)
        elif not entering.isdisjoint(node.inputs):
            entering.update(node.outputs)
    return found


def _of_levels(calibration: Calibration, scheme: Scheme, name: str) -> Limits:
    """An end of the grid at which usual rows are too is a bound of the activation, such as 0.

    If many channels with one step meet the low end, as after SiLU, it bounds the others too.
    """
    grid, own = scheme.grids[name], calibration.statistics[name]
    lows, highs = (np.median(x, axis=0) / grid.steps + grid.zero for x in (own.low, own.high))
    if not np.ptp(grid.steps):
        lows = lows.clip(max=np.quantile(lows, _MANY_CHANNELS, method="higher"))
    low = np.where((lows < 1) | (grid.zero < 2), -_NO_LIMIT, 1)
    high = np.where(highs > LEVELS - 1, _NO_LIMIT, LEVELS - 1)
    return Limits(low, high, grid.axis, _CLIPPED_SHARE)


def _with_spread(calibration: Calibration, scheme: Scheme, name: str, limits: Limits) -> Limits:
    """A row that is far fainter than the sample's would use only a few levels of the grid."""
    own, unit = calibration.statistics[name], scheme.grids[name].steps if limits.share else 1
    spreads = (own.high / unit).max(axis=1) - (own.low / unit).min(axis=1)
    return limits._replace(spread=_FAINT * float(np.quantile(spreads, 0.1)))


def guarded(
    narrow: FrozenGraph, exact: FrozenGraph, scheme: Scheme, stored: Mapping[str, str]
) -> FrozenGraph:
    """`stored` has the name of each tensor's integers. The float graph becomes a branch."""
    names = Upstream(narrow)
    outputs = [port.name for port in exact.outputs if port.name in exact.makers]
    unchecked = {name: names.unused(f"{name} (unchecked)") for name in outputs}
    nodes = [node.renamed(unchecked) for node in narrow.nodes]
    verdict: tuple[str, ...] = ()
    for name, (low, high, axis, share, spread) in scheme.limits.items():
        id, x = (
            names.unused(f"{name} (is usual)"),
            stored[name] if share else unchecked.get(name, name),
        )
        ends: list[Array] = [np.asarray(side, FLOAT32) for side in (low, high)]
        constants = (names.constant(f"{id}.{at}", side) for at, side in enumerate(ends))
        layer = layers.IsWithin(axis, share, spread)
        nodes.append(Node(id, layer, (x, *constants, *verdict), (id,)))
        verdict = (id,)
    ports = tuple(map(Port, unchecked.values()))
    body = exact.section(list(unchecked))
    taken = (*(port.name for port in body.inputs), *body.constants)
    branches = If(
        FrozenGraph(ports, ports, (), {}),
        FrozenGraph(tuple(map(Port, taken)), body.outputs, body.nodes, {}),
    )
    given = (*verdict, *unchecked.values(), *taken)
    nodes.append(Node(id := names.unused("unusual rows"), branches, given, tuple(unchecked)))
    wide = (*narrow.float32_nodes, id)
    return replace(narrow, nodes=tuple(nodes), constants=names.constants, float32_nodes=wide)
