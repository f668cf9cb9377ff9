"""The graph that travels: layers joined by tensor names, with sizes left open."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from edgepool.ops.compiler.tensor import Array, Tensor
from edgepool.ops.graph.schema import Schema
from edgepool.ops.immutable import immutable
from edgepool.ops.layers import Layer, Quantisation, ShapeOf
from edgepool.ops.wire import travels, travels_as


@travels
@immutable
class Port:
    """An input or output. A size that is a name or None is open; so is a missing type or shape."""

    name: str
    dtype: str | None = None
    dims: tuple[int | str | None, ...] | None = None
    quantisation: Quantisation | None = None
    alias: str = ""
    """Its name in a TFLite signature, which users may give in place of `name`."""

    schema: Schema | None = None

    @property
    def is_text(self) -> bool:
        """Whether its numbers are codes for text."""
        return self.schema is not None and self.schema.is_text

    def __str__(self) -> str:
        dims = ["..."] if self.dims is None else ["?" if n is None else str(n) for n in self.dims]
        return f"{'text' if self.is_text else self.dtype or 'any'} [{', '.join(dims)}]"


@travels
@immutable
class Node:
    """A layer with the names of its tensors. The id is stable, and an input named "" is absent."""

    id: str
    layer: Layer
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def kind(self) -> str:
        return self.layer.kind

    def renamed(self, names: Mapping[str, str]) -> Node:
        """With new names for some of its tensors."""
        inputs = tuple(names.get(name, name) for name in self.inputs)
        return Node(self.id, self.layer, inputs, tuple(names.get(n, n) for n in self.outputs))


@travels_as("Graph")
@immutable(eq=False)
class FrozenGraph:
    """Nodes in an order in which they can run. Every tensor name is given a value once."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Array]
    float16: bool = False
    """Whether a backend that has float16 arithmetic may use it. The ports keep their types."""

    float32_nodes: tuple[str, ...] = ()
    """The ids of the nodes that compute in float32 even so."""

    @functools.cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """The constants. All plans share these, and so share what is derived from them."""
        return {name: Tensor.of(value) for name, value in self.constants.items()}

    @functools.cached_property
    def makers(self) -> Mapping[str, str]:
        """The id of the node that gives each tensor."""
        return {name: node.id for node in self.nodes for name in node.outputs}

    @property
    def data_nodes(self) -> tuple[Node, ...]:
        """The nodes that touch data. The rest is shape arithmetic, which specialising folds."""
        known = {"", *self.constants}
        nodes = []
        for node in self.nodes:
            if isinstance(node.layer, ShapeOf) or known.issuperset(node.inputs):
                known.update(node.outputs)
            else:
                nodes.append(node)
        return tuple(nodes)

    def section(self, outputs: Sequence[str], given: Collection[str] = ()) -> FrozenGraph:
        """The part that computes `outputs` from the inputs and from the tensors in `given`."""
        needed = dict.fromkeys(outputs)
        nodes = []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.outputs):
                nodes.append(node)
                needed.update(dict.fromkeys(name for name in node.inputs if name))
        made = {name for node in nodes for name in node.outputs}
        ports = {port.name: port for port in (*self.outputs, *self.inputs)}
        free = [name for name in needed if name not in made and name not in self.constants]
        return replace(
            self,
            inputs=tuple(ports.get(name, Port(name)) for name in free),
            outputs=tuple(ports.get(name, Port(name)) for name in outputs),
            nodes=tuple(reversed(nodes)),
            constants={name: self.constants[name] for name in needed if name in self.constants},
        )

    def pruned(self, outputs: Sequence[str] | None = None) -> FrozenGraph:
        """Drops the nodes that the outputs do not need. The inputs stay, as callers pass them."""
        names = [port.name for port in self.outputs] if outputs is None else outputs
        return replace(self.section(names), inputs=self.inputs)

    def with_constants(self, values: Mapping[str, Array]) -> FrozenGraph:
        """A copy in which some inputs have become constants."""
        inputs = tuple(port for port in self.inputs if port.name not in values)
        return replace(self, inputs=inputs, constants={**self.constants, **values})
