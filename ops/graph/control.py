"""Branches and loops. Once its condition is known, each is replaced by the nodes it stands for.

A body has no constants and reads nothing but its inputs, so weights stay in the outer graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from edgepool.ops import layers
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.layers.base import Layer, layer

MAX_ITERATIONS = 10_000
_LOOSE_PIECES = 32


class Control(Layer):
    def unfold(self, lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> list[Node]:
        """Nodes that give the same outputs, under the same id."""
        raise NotImplementedError


@layer
class If(Control):
    """Takes the condition, the inputs of `then`, and the inputs of `otherwise`."""

    then: FrozenGraph
    otherwise: FrozenGraph

    def unfold(self, lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> list[Node]:
        middle = 1 + len(self.then.inputs)
        if lowering.number(tensors[node.inputs[0]]):
            nodes, results = _spliced(self.then, node.inputs[1:middle], node, 0)
        else:
            nodes, results = _spliced(self.otherwise, node.inputs[middle:], node, 0)
        return nodes + _renamed(results, node)


@layer
class Loop(Control):
    """ONNX's Loop, of which `done` iterations have run. Gives the state, then the stacked results.

    Takes the limit and the condition, either of which may be left out, the `carried` tensors of
    state, the body's other inputs, and the pieces so far of each stacked result. The body takes the
    iteration's number in place of the limit, and gives the condition, the state and its results.
    """

    body: FrozenGraph
    carried: int
    done: int = 0

    def unfold(self, lowering: Lowering, node: Node, tensors: Mapping[str, Tensor]) -> list[Node]:
        limit, condition = node.inputs[:2]
        state, taken = node.inputs[2 : 2 + self.carried], len(self.body.inputs)
        shared, ports = node.inputs[2 + self.carried : taken], self.body.outputs[1 + self.carried :]
        pieces = [node.inputs[taken + i :: len(ports)] for i in range(len(ports))]
        nodes: list[Node] = []

        def add(layer: Layer, *inputs: str) -> str:
            name = f"{node.outputs[0]}@{self.done}.{len(nodes)}"
            nodes.append(Node(node.id, layer, inputs, (name,)))
            return name

        ended = limit and self.done >= lowering.integer(tensors[limit])
        if ended or (condition and not lowering.number(tensors[condition])):
            stacks = [
                add(layers.Concat(0), *some) if some else add(_nothing(port))
                for some, port in zip(pieces, ports, strict=True)
            ]
            return nodes + _renamed([*state, *stacks], node)
        if self.done >= MAX_ITERATIONS:
            raise ShapeError(f"it has not ended after {MAX_ITERATIONS:,} iterations")
        head = add(layers.Fill(self.done, "int64")), condition or add(layers.Fill(1, "bool"))
        body, results = _spliced(self.body, (*head, *state, *shared), node, self.done)
        nodes += body
        if pieces and len(pieces[0]) >= _LOOSE_PIECES:
            pieces = [(add(layers.Concat(0), *some),) for some in pieces]
        older = [name for names in zip(*pieces, strict=True) for name in names]
        newest = [add(layers.Stack(0), name) for name in results[1 + self.carried :]]
        inputs = (limit, *results[: 1 + self.carried], *shared, *older, *newest)
        return [*nodes, replace(node, layer=replace(self, done=self.done + 1), inputs=inputs)]


def _spliced(
    graph: FrozenGraph, inputs: Sequence[str], node: Node, iteration: int
) -> tuple[list[Node], list[str]]:
    """The graph's nodes and outputs, reading `inputs` and with names of their own."""
    names = {"": "", **{port.name: name for port, name in zip(graph.inputs, inputs, strict=True)}}
    nodes = []
    for inner in graph.nodes:
        names.update((name, f"{node.outputs[0]}@{iteration}/{name}") for name in inner.outputs)
        nodes.append(replace(inner.renamed(names), id=node.id))
    return nodes, [names[port.name] for port in graph.outputs]


def _renamed(results: Sequence[str], node: Node) -> list[Node]:
    pairs = zip(results, node.outputs, strict=True)
    return [Node(node.id, layers.Identity(), (result,), (name,)) for result, name in pairs]


def _nothing(port: Port) -> Layer:
    sides = (side if isinstance(side, int) else 0 for side in port.dims or ())
    return layers.Fill(0, port.dtype or "float32", (0, *sides))
