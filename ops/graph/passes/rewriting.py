"""Applies rules that each replace one node, having looked at what comes before it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.layers import ElementwiseBinary, Layer


class Upstream:
    """What a rule can ask about the nodes and constants before the node being rewritten.

    A name of None stands for a tensor that an earlier question did not find, and matches nothing.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        self.constants = dict(graph.constants)
        self.producers: dict[str, Node] = {}
        self._readers = Counter(name for node in graph.nodes for name in node.inputs)
        self._readers.update(port.name for port in graph.outputs)
        self._names = {*self._readers, *self.constants, *(port.name for port in graph.inputs)}
        self._names.update(name for node in graph.nodes for name in node.outputs)

    def sole_producer(self, name: str) -> Node | None:
        """The node that gives a tensor, if just one node reads it."""
        return self.producers.get(name) if self._readers[name] == 1 else None

    def input_of(self, name: str | None, layer: Layer) -> str | None:
        """`x`, if the tensor is `layer(x)`."""
        node = self.producers.get(name or "")
        return node.inputs[0] if node and node.layer == layer and len(node.inputs) == 1 else None

    def operands(self, name: str | None, operation: str) -> list[tuple[str, str]]:
        """The operands, if the tensor is that binary operation: both ways round if it commutes."""
        node = self.producers.get(name or "")
        if node is None or node.layer != ElementwiseBinary(operation) or len(node.inputs) != 2:
            return []
        x, y = node.inputs
        return [(x, y), (y, x)] if operation in ("Add", "Mul", "Maximum") else [(x, y)]

    def number(self, name: str) -> float | None:
        """The value of a float constant with no axes, which cannot change a shape."""
        value = self.constants.get(name)
        return None if value is None or value.ndim or value.dtype.kind != "f" else float(value)

    def with_number(self, name: str | None, operation: str) -> tuple[str, float] | None:
        """`(x, n)`, if the tensor is `x` combined with the number `n`."""
        pairs = ((x, self.number(y)) for x, y in self.operands(name, operation))
        return next(((x, number) for x, number in pairs if number is not None), None)

    def unused(self, like: str) -> str:
        """A name for a new tensor."""
        name = like
        while name in self._names:
            name += "'"
        self._names.add(name)
        return name

    def constant(self, like: str, value: Array) -> str:
        """Adds a constant, and gives its name."""
        name = self.unused(like)
        self.constants[name] = np.asarray(value, order="C")
        return name


Rule: TypeAlias = Callable[[Node, Upstream], Node | None]
"""Gives a node with the same outputs that does the work of several, or None."""


def rewrite(graph: FrozenGraph, rules: Sequence[Rule]) -> FrozenGraph:
    upstream, nodes = Upstream(graph), []
    for node in graph.nodes:
        upstream.producers.update(dict.fromkeys(node.outputs, node))
        is_simple = len(node.outputs) == 1 and any(node.inputs[:1])
        for rule in rules if is_simple else ():
            node = rule(node, upstream) or node
            upstream.producers[node.outputs[0]] = node
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), constants=upstream.constants).pruned()
