"""Lets users call a model's inputs and outputs by the names in its TFLite signature."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.layers import Identity

T = TypeVar("T")


def by_port_name(ports: Sequence[Port], given: Mapping[str, T]) -> dict[str, T]:
    """The same values, with each key that is a port's alias changed to that port's name."""
    names = {port.alias: port.name for port in ports if port.alias and port.name not in given}
    return {names.get(key, key): value for key, value in given.items()}


def with_aliased_outputs(graph: FrozenGraph, wanted: Collection[str]) -> FrozenGraph:
    """Adds a copy of each output whose alias is wanted, under that alias."""
    ports = [port for port in graph.outputs if port.alias and port.alias in wanted]
    nodes = (Node(f"{p.alias} (alias)", Identity(), (p.name,), (p.alias,)) for p in ports)
    outputs = (replace(port, name=port.alias, alias="") for port in ports)
    return replace(graph, nodes=(*graph.nodes, *nodes), outputs=(*graph.outputs, *outputs))
