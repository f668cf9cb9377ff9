"""Makes a model that was saved in float16 compute in float32."""

from dataclasses import replace

import numpy as np

from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.graph.passes.bodies import bodies_of, with_bodies
from edgepool.ops.layers import Cast

_NARROW, _WIDEN = Cast("float16"), Cast("float32")


def erase_float16(graph: FrozenGraph) -> FrozenGraph:
    """Only the model's own inputs and outputs stay in float16, each behind a cast."""
    graph = _widened(graph)
    entering = [port.name for port in graph.inputs if port.dtype == "float16"]
    leaving = [port.name for port in graph.outputs if port.dtype == "float16"]
    wide = {name: f"{name} (float32)" for name in (*entering, *leaving)}
    if not wide:
        return graph
    nodes = (
        *(Node(wide[name], _WIDEN, (name,), (wide[name],)) for name in entering),
        *(node.renamed(wide) for node in graph.nodes),
        *(Node(f"{n} (float16)", _NARROW, (wide[n],), (n,)) for n in leaving if n not in entering),
    )
    constants = {wide.get(name, name): value for name, value in graph.constants.items()}
    return replace(graph, nodes=nodes, constants=constants)


def _widened(graph: FrozenGraph) -> FrozenGraph:
    graph = graph.pruned()  # An importer may leave each weight under two names.
    constants = {
        name: value.astype(np.float32) if value.dtype == np.float16 else value
        for name, value in graph.constants.items()
    }
    return replace(graph, nodes=tuple(map(_widened_node, graph.nodes)), constants=constants)


def _widened_node(node: Node) -> Node:
    if node.layer == _NARROW:
        return replace(node, layer=_WIDEN)
    return with_bodies(node, {name: _widened_body(x) for name, x in bodies_of(node).items()})


def _widened_body(body: FrozenGraph) -> FrozenGraph:
    outputs = (replace(p, dtype="float32") if p.dtype == "float16" else p for p in body.outputs)
    return _widened(replace(body, outputs=tuple(outputs)))
