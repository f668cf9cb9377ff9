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

_WATCHED_RUNS = 3
_CLIPPED_SHARE = 0.002
"""A row is unusual if more of a tensor's values than this are at the ends of their grid."""

_OVERSHOOT = 0.25
"""A float input may have spikes, so no value may leave its grid by more than this share of it."""

_FAINT = 0.4
_NO_LIMIT = 2 * LEVELS


def with_limits(calibration: Calibration, scheme: Scheme) -> Scheme:
    """Watches where float inputs enter 8 bits, and a few tensors further on.

    Those are the smallest in their part of the graph, which lie between its fused blocks.
    """
    found = calibration.structure
    chosen = [node for node in found.convolutions if node.id in scheme.products]
    if not (read := list(dict.fromkeys(node.inputs[0] for node in chosen))):
        return scheme
    parts = runs(read[1:], _WATCHED_RUNS)
    smallest = (min(run, key=lambda x: np.prod(found.shapes[x])) for run in parts)
    limits = {name: _of_levels(calibration, scheme, name) for name in (read[0], *smallest)}
    for name in entries(calibration.graph, {node.id for node in chosen}).values():
        grid, spare = scheme.grids[name], _OVERSHOOT * LEVELS
        low, high = ((x - grid.zero) * grid.steps for x in (-spare, LEVELS + spare))
        limits[name] = Limits(low, high, 0)
    limits[read[0]] = _with_spread(calibration, scheme, read[0], limits[read[0]])
    return replace(scheme, limits=limits)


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
    """An end of the grid at which usual rows are too is a bound of the activation, such as 0."""
    grid, own = scheme.grids[name], calibration.statistics[name]
    lows, highs = (np.median(x, axis=0) / grid.steps + grid.zero for x in (own.low, own.high))
    low = np.where((lows < 1) | (grid.zero < 2), -_NO_LIMIT, 1)
    high = np.where(highs > LEVELS - 1, _NO_LIMIT, LEVELS - 1)
    return Limits(low, high, _CLIPPED_SHARE)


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
    for name, (low, high, share, spread) in scheme.limits.items():
        id, x = (
            names.unused(f"{name} (is usual)"),
            stored[name] if share else unchecked.get(name, name),
        )
        ends: list[Array] = [np.asarray(side, FLOAT32) for side in (low, high)]
        constants = (names.constant(f"{id}.{at}", side) for at, side in enumerate(ends))
        layer = layers.IsWithin(scheme.grids[name].axis, share, spread)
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
