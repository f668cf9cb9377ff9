"""Puts a graph together node by node, for the importers and for `edgepool.Graph`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.frozen import FrozenGraph, Node, Port
from edgepool.ops.layers import Identity, Layer
from edgepool.ops.wire import is_numeric

Source: TypeAlias = str | Array | None
"""A tensor's name, a constant, or None for an input that is left out."""


class GraphBuilder:
    """`reserved` are names that the caller will give later, and that no new tensor may take."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.inputs: list[Port] = []
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.defined = {""}
        self._names = set(reserved)
        self._ids: set[str] = set()

    def extend(self, graph: FrozenGraph) -> None:
        for port in graph.inputs:
            self.input(port)
        for name, value in graph.constants.items():
            self.constant(value, name)
        for node in graph.nodes:
            self._append(node)

    def input(self, port: Port) -> str:
        self._define(port.name)
        self.inputs.append(port)
        return port.name

    def constant(self, value: Array, name: str | None = None) -> str:
        name = _unused("constant", self._names) if name is None else name
        if not is_numeric(value.dtype):
            raise ModelError(f"The constant {name!r} is of type {value.dtype}, which is no number.")
        self._define(name)
        self.constants[name] = np.asarray(value, order="C")
        return name

    def placeholder(self) -> str:
        """Stands for a tensor that cannot be made, in a model that will be refused."""
        return self.constant(np.zeros(()))

    def add(
        self, layer: Layer, inputs: Sequence[Source], id: str, count: int = 1
    ) -> tuple[str, ...]:
        """Adds a node under `id`, or a name like it, and gives the names of its outputs."""
        names = [self.constant(x) if isinstance(x, np.ndarray) else x or "" for x in inputs]
        id = _unused(id, self._ids)
        outputs = tuple(_unused(f"{id}:{index}", self._names) for index in range(count))
        self._append(Node(id, layer, tuple(names), outputs))
        return outputs

    def rename(self, tensor: str, name: str, fresh: bool) -> None:
        """Makes a tensor known as `name`. `fresh` says that nothing else refers to it yet."""
        last = self.nodes[-1] if self.nodes else None
        if fresh and last and tensor in last.outputs:
            self._define(name)
            outputs = tuple(name if output == tensor else output for output in last.outputs)
            self.nodes[-1] = replace(last, outputs=outputs)
        elif tensor in self.constants:
            self.constant(self.constants[tensor], name)
        else:
            self._append(Node(_unused(name, self._ids), Identity(), (tensor,), (name,)))

    def graph(self, outputs: Sequence[Port]) -> FrozenGraph:
        for port in outputs:
            if port.name not in self.defined or not port.name:
                raise ModelError(f"Nothing computes the output {port.name!r}.")
        return FrozenGraph(
            tuple(self.inputs), tuple(outputs), tuple(self.nodes), dict(self.constants)
        )

    def _append(self, node: Node) -> None:
        for name in node.inputs:
            if name not in self.defined:
                raise ModelError(f"{node.id!r} reads {name!r}, which nothing before it computes.")
        for name in filter(None, node.outputs):
            self._define(name)
        self._ids.add(node.id)
        self.nodes.append(node)

    def _define(self, name: str) -> None:
        if name in self.defined:
            raise ModelError(f"The tensor name {name!r} is empty or used twice.")
        self.defined.add(name)
        self._names.add(name)


def _unused(name: str, taken: set[str]) -> str:
    unused, number = name, len(taken)
    while unused in taken:
        unused, number = f"{name}#{number}", number + 1
    taken.add(unused)
    return unused
