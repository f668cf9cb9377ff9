"""Computes once what a graph computes several times, as exporters often write it."""

from dataclasses import replace

from edgepool.ops.graph.control import Control
from edgepool.ops.graph.frozen import FrozenGraph

_COMPARED_ELEMENTS = 16


def without_duplicates(graph: FrozenGraph) -> FrozenGraph:
    """The graph's outputs keep their names, but other tensors may lose theirs."""
    first: dict[object, tuple[str, ...]] = {}
    names: dict[str, str] = {}
    for name, x in graph.constants.items():
        if x.size <= _COMPARED_ELEMENTS:
            (names[name],) = first.setdefault((x.dtype, x.shape, x.tobytes()), (name,))
    ports, nodes = {port.name for port in graph.outputs}, []
    for node in graph.nodes:
        inputs = tuple([names.get(name, name) for name in node.inputs])
        if not isinstance(node.layer, Control) and ports.isdisjoint(node.outputs):
            key = node.layer.signature, inputs, tuple(map(bool, node.outputs))
            if (outputs := first.setdefault(key, node.outputs)) != node.outputs:
                names.update(zip(node.outputs, outputs, strict=True))
                continue
        nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))
