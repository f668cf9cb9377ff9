"""Optimises the bodies of branches and loops, and moves their constants to the outer graph."""

from collections.abc import Callable
from dataclasses import replace

from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.graph.passes.rewriting import Upstream


def bodies_of(node: Node) -> dict[str, FrozenGraph]:
    """A layer's subgraphs by the names of its fields, in the order in which they take inputs."""
    return {name: x for name, x in vars(node.layer).items() if isinstance(x, FrozenGraph)}


def with_bodies(node: Node, bodies: dict[str, FrozenGraph]) -> Node:
    return replace(node, layer=replace(node.layer, **bodies)) if bodies else node  # type: ignore[type-var]


def optimise_bodies(
    graph: FrozenGraph, optimise: Callable[[FrozenGraph], FrozenGraph]
) -> FrozenGraph:
    """Each constant of a body becomes one more input, after those that the body already has."""
    upstream, nodes = Upstream(graph), []
    for node in graph.nodes:
        bodies = {name: optimise(x) for name, x in bodies_of(node).items()}
        inputs, end = list(node.inputs), len(node.inputs)
        for field, body in reversed(bodies.items()):
            inputs[end:end] = [upstream.constant(*item) for item in body.constants.items()]
            end -= len(body.inputs)
            ports = (*body.inputs, *map(Port, body.constants))
            bodies[field] = replace(body, inputs=ports, constants={})
        nodes.append(replace(with_bodies(node, bodies), inputs=tuple(inputs)))
    return replace(graph, nodes=tuple(nodes), constants=upstream.constants)
