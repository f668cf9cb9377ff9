"""What an operator's function sees of its node, and how it adds layers to the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from edgepool.ops.building import GraphBuilder, Source
from edgepool.ops.layers import Layer
from edgepool.ops.tensor import Array

Operator: TypeAlias = Callable[["Site"], str | tuple[str, ...]]
OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[Operator], Operator]:
    """Registers a function that adds a node's layers and returns its outputs."""

    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class NotSupported(Exception):
    """A form of an operator that edgepool does not run. The text completes its name."""


class Site:
    def __init__(self, builder: GraphBuilder, node: onnx.NodeProto, opset: int) -> None:
        self.builder = builder
        self.node = node
        self.opset = opset
        self.inputs = tuple(node.input)
        self._attributes = {attribute.name: attribute for attribute in node.attribute}

    def input(self, index: int) -> str:
        """An input's name, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self._attributes:
            return default
        value = helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        if isinstance(value, bytes):
            return value.decode()
        return tuple(value) if isinstance(value, list) else value

    def constant(self, index: int) -> Array | None:
        return self.builder.constants.get(self.input(index))

    def add(self, layer: Layer, *inputs: Source) -> str:
        return self.add_many(layer, 1, *inputs)[0]

    def add_many(self, layer: Layer, count: int, *inputs: Source) -> tuple[str, ...]:
        return self.builder.add(layer, inputs, self.node.name or self.node.output[0], count)
