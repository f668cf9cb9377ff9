"""What each channel of a float graph's tensors holds on sample rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.quantiser.scheme import before_activation
from edgepool.ops.quantiser.structure import Structure, is_curved
from edgepool.ops.runtime.columns import Column

_FUNCTIONS: tuple[Literal["Min", "Max", "Mean"], ...] = ("Min", "Max", "Mean")
_USUAL_SHARE, _OUTLYING = 0.8, 8


class Statistics(NamedTuple):
    """Each is [rows, channels]."""

    low: Array
    high: Array
    mean: Array

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low).clip(1e-20), float)

    @property
    def reach(self) -> Array:
        """The largest size of a value in each channel."""
        return np.asarray(self.peaks.max(axis=0))


def observing(graph: FrozenGraph, found: Structure) -> FrozenGraph:
    """The graph with the statistics as its outputs, so that no whole tensor has to be kept."""
    curved = {node.id for node in found.convolutions if is_curved(node)}
    nodes, ports = list[Node](), list[Port]()

    def observe(name: str, like: str) -> None:
        for function in _FUNCTIONS if like in found.axes else ():
            others = set(range(len(found.shapes[like]))) - {found.axes[like]}
            output, layer = f"{function} {name}", layers.Reduce(function, tuple(others))
            nodes.append(Node(output, layer, (name,), (output,)))
            ports.append(Port(output))

    for port in graph.inputs:
        observe(port.name, port.name)
    for node in graph.nodes:
        if node.id in curved:
            layer = node.layer
            assert isinstance(layer, layers.Convolution)
            assert layer.activation
            sums = before_activation(node)
            nodes.append(replace(node, layer=replace(layer, activation=None), outputs=(sums,)))
            observe(sums, node.outputs[0])
            node = Node(sums, layer.activation, (sums,), node.outputs)
        nodes.append(node)
        for name in node.outputs:
            observe(name, name)
    return replace(graph, nodes=tuple(nodes), outputs=tuple(ports)).pruned()


def gathered(outputs: Mapping[str, Column]) -> dict[str, Statistics]:
    """From the outputs of the `observing` graph. A row with NaN or infinity is left out."""
    arrays = {name: np.reshape(column, (len(column), -1)) for name, column in outputs.items()}
    is_finite = np.all([np.isfinite(x).all(axis=1) for x in arrays.values()], axis=0)
    names = dict.fromkeys(name.split(" ", 1)[1] for name in arrays) if is_finite.any() else {}
    found = {
        name: Statistics(*(arrays[f"{function} {name}"][is_finite] for function in _FUNCTIONS))
        for name in names
    }
    return _without_outliers(found) if found else found


def _without_outliers(found: Mapping[str, Statistics]) -> dict[str, Statistics]:
    """Drops the few rows whose values are far larger than the others' throughout the graph."""
    sizes = np.mean([np.log(own.peaks.max(axis=1)) for own in found.values()], axis=0)
    is_usual = sizes <= np.quantile(sizes, _USUAL_SHARE, method="higher") + np.log(_OUTLYING)
    return {name: Statistics(*(x[is_usual] for x in own)) for name, own in found.items()}
