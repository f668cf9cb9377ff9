"""Which nodes of a float graph can work in 8 bits, and where their tensors have channels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import FLOAT32, Array, Shape
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.runtime.survey import Survey

_LEAST_SHARE = 0.01
"""A product with one vector or one output, such as a classifier or a gate, stays in float below
this share of the model's work. It would gain little, and nothing evens its errors out."""


class Structure(NamedTuple):
    """`work` has the multiplications of each product that can be quantised, by its id.

    `followers` only add or move what convolutions give, and can do so in 8 bits. `axes` has the
    channel axis of each tensor that those nodes read or write, and `channels` its length.
    """

    work: Mapping[str, int]
    convolutions: tuple[Node, ...]
    followers: tuple[Node, ...]
    axes: Mapping[str, int]
    channels: Mapping[str, int]
    shapes: Mapping[str, Shape]


def structure(graph: FrozenGraph, survey: Survey) -> Structure:
    tensors, total = survey.tensors, survey.multiplications
    work, convolutions, followers, axes = {}, [], [], dict[str, int]()
    front = _front_end(graph, survey)
    for surveyed in () if is_quantised(graph) else survey.nodes:
        node = surveyed.node
        given = [*data_inputs(node), *node.outputs]
        if not all(x in tensors and tensors[x].dtype == FLOAT32 for x in given):
            continue
        shapes = [tensors[name].shape for name in given]
        if len(set(map(len, shapes))) > 1 or not all(map(math.prod, shapes)):
            continue
        if _is_product(node, graph.constants) and node.id not in front:
            weights = weights_of(node, graph.constants)
            depth, vectors = weights[0].size, math.prod(shapes[-1]) // len(weights)
            own = depth * math.prod(shapes[-1])
            if 1 in (vectors, len(weights)) and own < _LEAST_SHARE * total:
                continue
            if isinstance(node.layer, layers.Convolution):
                axis = 1 if node.layer.layout == "NCHW" else len(shapes[0]) - 1
                if axes.get(given[0], axis) == axis:
                    axes.update(dict.fromkeys(given, axis))
                    convolutions.append(node)
                    work[node.id] = own
            elif shapes[0][-1] == depth:
                work[node.id] = own
        elif len(known := {axes[x] for x in given if x in axes}) == 1:
            (axis,) = known
            is_data = graph.constants.keys().isdisjoint(given)
            if is_data and _follows(node, graph.constants, axis, shapes):
                axes.update(dict.fromkeys(given, axis))
                followers.append(node)
    channels = {name: tensors[name].shape[axis] for name, axis in axes.items()}
    sides = {name: tensors[name].shape for name in axes}
    return Structure(work, tuple(convolutions), tuple(followers), axes, channels, sides)


def is_quantised(graph: FrozenGraph) -> bool:
    """What its publisher left in float is likely to need that."""
    return any(isinstance(x.layer, layers.Quantised | layers.IntegerProduct) for x in graph.nodes)


def _front_end(graph: FrozenGraph, survey: Survey) -> set[str]:
    """The nodes that make a spectrogram for a logarithm, which brings out its smallest values."""
    work, ids = {own.node.id: own.multiplications for own in survey.nodes}, set[str]()
    for node in graph.nodes:
        if node.layer == layers.ElementwiseUnary("Log"):
            before = {own.id for own in graph.section(node.inputs).nodes}
            if sum(work.get(id, 0) for id in before) < sum(work.values()) / 2:
                ids |= before
    return ids


def runs(names: Sequence[str], count: int) -> list[Sequence[str]]:
    """Up to `count` runs of neighbours, of nearly equal length."""
    size = max(math.ceil(len(names) / max(count, 1)), 1)
    return [names[start : start + size] for start in range(0, len(names), size)]


def data_inputs(node: Node) -> tuple[str, ...]:
    is_joining = isinstance(node.layer, layers.Concat | layers.ElementwiseBinary)
    return node.inputs if is_joining else node.inputs[:1]


def weights_of(node: Node, constants: Mapping[str, Array]) -> Array:
    """A product's weights as [outputs, ..., inputs of a group]."""
    weights = constants[node.inputs[1]]
    match node.layer:
        case layers.Convolution(layout="NCHW"):
            return np.moveaxis(weights, 1, -1)
        case layers.MatMul(transpose_b=False) | layers.FullyConnected(transpose_weights=False):
            return weights.T
    return weights


def upper_bound(node: Node) -> float | None:
    """How high the node's activation lets values go, if it does no more than clamp from 0."""
    match getattr(node.layer, "activation", None):
        case layers.Activation(function="ReLu"):
            return math.inf
        case layers.Activation(function="BoundedReLu", a=high, b=0) if high > 0:
            return high
    return None


def is_curved(node: Node) -> bool:
    """Whether the node's activation takes a table in 8 bits."""
    return bool(getattr(node.layer, "activation", None)) and upper_bound(node) is None


def _is_product(node: Node, constants: Mapping[str, Array]) -> bool:
    layer = node.layer
    if type(layer) not in (layers.Convolution, layers.FullyConnected, layers.MatMul):
        return False
    if not all(name in constants for name in node.inputs[1:] if name):
        return False
    if getattr(layer, "transpose_a", False) or node.inputs[0] in constants:
        return False
    weights = constants[node.inputs[1]]
    is_matrix = isinstance(layer, layers.Convolution) or weights.ndim == 2
    return is_matrix and all(np.isfinite(constants[x]).all() for x in node.inputs[1:] if x)


def _follows(
    node: Node, constants: Mapping[str, Array], axis: int, shapes: list[tuple[int, ...]]
) -> bool:
    match node.layer:
        case layers.ElementwiseBinary(operation="Add"):
            return not is_curved(node) and len({shape[axis] for shape in shapes}) == 1
        case layers.Concat(axis=joined):
            return joined % len(shapes[0]) == axis
        case layers.Pad():
            fills = [name for name in node.inputs[2:3] if name]
            return all(name in constants and not constants[name].any() for name in fills)
        case layers.Resize(mode="nearest", coordinates=coordinates):
            return coordinates != "tf_crop_and_resize"
        case layers.Pooling2d(pool="Max"):
            return len({shape[axis] for shape in shapes}) == 1
    return isinstance(node.layer, layers.Split | layers.Slice | layers.StridedSlice)
