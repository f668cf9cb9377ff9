"""Estimates how much noise in each channel of each tensor harms the graph's results."""

from collections.abc import Mapping

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.quantiser.statistics import Statistics
from edgepool.ops.quantiser.structure import Structure, data_inputs, weights_of

_LEAST_ACTIVITY = 0.05


def noise_gains(
    graph: FrozenGraph, found: Structure, statistics: Mapping[str, Statistics]
) -> dict[str, Array]:
    """The variance that a unit of independent noise adds to the results, up to a common factor.

    It is passed backwards through the squares of the weights, as in Optimal Brain Damage. At the
    input of a layer that the structure does not cover, noise counts by its share of the range.
    """
    known = {node.id for node in (*found.convolutions, *found.followers)}
    ends = {port.name for port in graph.outputs}
    ends.update(name for node in graph.data_nodes if node.id not in known for name in node.inputs)
    gains = {
        name: np.full(channels, (name in ends) / np.square(statistics[name].reach).sum())
        for name, channels in found.channels.items()
    }
    for node in reversed([node for node in graph.nodes if node.id in known]):
        gain, inputs = _before_activation(node, gains, statistics), data_inputs(node)
        if isinstance(node.layer, layers.Convolution):
            squares = _squares(node, graph) * gain[:, np.newaxis]
            grouped = squares.reshape(node.layer.groups, -1, squares.shape[1])
            gains[inputs[0]] += grouped.sum(axis=1).reshape(-1)
        elif isinstance(node.layer, layers.Concat):
            cuts = np.cumsum([found.channels[name] for name in inputs])
            for name, part in zip(inputs, np.split(gain, cuts[:-1]), strict=True):
                gains[name] += part
        else:
            for name in inputs:
                gains[name] += gain if len(gain) == len(gains[name]) else gain.mean()
    return gains


def _before_activation(
    node: Node, gains: Mapping[str, Array], statistics: Mapping[str, Statistics]
) -> Array:
    """An activation passes noise only where it is on, which a channel's mean and peak suggest."""
    gain = np.concatenate([gains[name] for name in node.outputs])
    if not getattr(node.layer, "activation", None):
        return gain
    own = statistics[node.outputs[0]]
    activity = 4 * np.abs(own.mean).mean(axis=0) / own.reach
    return np.asarray(gain * activity.clip(_LEAST_ACTIVITY, 1))


def _squares(node: Node, graph: FrozenGraph) -> Array:
    weights = weights_of(node, graph.constants)
    return np.asarray(np.square(weights).sum(axis=tuple(range(1, weights.ndim - 1))))
