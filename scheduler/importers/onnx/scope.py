"""Walks the nodes of a graph, a subgraph or a function's body."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import Port
from edgepool.scheduler.importers.context import (
    OperatorContext,
    OperatorTable,
    Refusals,
    UnsupportedForm,
)
from edgepool.scheduler.importers.onnx import functions
from edgepool.scheduler.importers.onnx.functions import TensorTypes
from edgepool.scheduler.importers.onnx.values import FOUR_BIT_TYPES, array_of, initializers

LAST_OPSET = 29
"""The operator functions follow the specification up to here."""

_READ_FOUR_BITS = ("DequantizeLinear", "GatherBlockQuantized")

OPERATORS: OperatorTable[OnnxContext] = OperatorTable()
operator = OPERATORS.register
microsoft = functools.partial(operator, prefix="com.microsoft.")
ml_operator = functools.partial(operator, prefix="ai.onnx.ml.")

NONSTANDARD: OperatorTable[OnnxContext] = OperatorTable()
"""Operators that ONNX Runtime runs in the default domain, at opsets where ONNX has none."""


@dataclass
class OnnxSource:
    """What all the scopes of a model share."""

    file: Path | None
    refusals: Refusals = field(default_factory=Refusals)


@dataclass
class Scope:
    """The tensors of one graph. `names` maps ONNX's names to the builder's.

    With `keeps_names`, the builder uses ONNX's names. What a subgraph reads from its `outer` scope
    becomes an input, and is listed in `captured`. `four_bit` names the constants that had 4 bits.
    """

    source: OnnxSource
    builder: GraphBuilder
    opsets: dict[str, int]
    types: TensorTypes
    keeps_names: bool = False
    outer: Scope | None = None
    id: str = ""
    names: dict[str, str] = field(default_factory=dict)
    captured: list[str] = field(default_factory=list)
    four_bit: set[str] = field(default_factory=set)
    sequences: dict[str, object] = field(default_factory=dict)

    def walk(self, graph: onnx.GraphProto) -> None:
        for values, tensor in initializers(graph):
            if values.data_type in FOUR_BIT_TYPES:
                self.four_bit.add(values.name)
            with self.source.refusals.collecting("constants"):
                self.names[values.name] = self.builder.placeholder()
                self._define(values.name, self.builder.constant(array_of(tensor, self.source.file)))
        for node in graph.node:
            domain = functions.domain_of(node.domain)
            kind = f"{domain}.{node.op_type}" if domain else node.op_type
            results, known = None, len(self.builder.nodes)
            with self.source.refusals.collecting(kind):
                results = self._convert(node, kind, domain)
            for index, name in enumerate(node.output):
                if name and results is None:
                    self.names[name] = self.builder.placeholder()
                elif name and results:
                    self._define(name, results[index], len(self.builder.nodes) > known)

    def tensor(self, name: str) -> str:
        if name and name not in self.names:
            if self.outer is None:
                raise ModelError(f"Nothing computes {name!r} before it is read. Export it again.")
            outer = self.outer.tensor(name)
            if (value := self.outer.builder.constants.get(outer)) is not None:
                self.names[name] = self.builder.constant(value)
            else:
                self.names[name] = self.add_input()
                self.captured.append(outer)
        return self.names[name] if name else ""

    def add_input(self) -> str:
        return self.builder.input(Port(f"input {len(self.builder.inputs)}"))

    def inner(self) -> Scope:
        """The scope of a subgraph."""
        return Scope(
            self.source, GraphBuilder(), self.opsets, self.types, outer=self, four_bit=self.four_bit
        )

    def _define(self, name: str, tensor: str, fresh: bool = False) -> None:
        self.names[name] = tensor
        if self.keeps_names:
            self.builder.rename(tensor, name, fresh)
            self.names[name] = name

    def _convert(self, node: onnx.NodeProto, kind: str, domain: str) -> tuple[str, ...]:
        opset = self.opsets.get(domain, 1)
        is_defined = defs.has(node.op_type, opset, domain)
        schema = defs.get_schema(node.op_type, opset, domain) if is_defined else None
        table = NONSTANDARD if schema is None and not domain else OPERATORS
        if schema is None and kind not in table:
            raise UnsupportedForm(f"at opset {opset}" if kind in OPERATORS else "")
        ctx = OnnxContext(self, node, opset, schema)
        if node.op_type not in _READ_FOUR_BITS and self.four_bit.intersection(node.input):
            raise UnsupportedForm("on 4-bit integers")
        if kind in table and (schema is None or schema.since_version <= LAST_OPSET):
            made = table[kind](ctx)
        else:
            made = ctx.expand()
        results = (made,) if isinstance(made, str) else made
        if any(node.output[len(results) :]):
            raise UnsupportedForm(f"with more than {len(results)} output(s)")
        return results


class OnnxContext(OperatorContext):
    """Gives an operator's function the inputs and attributes of its node."""

    def __init__(
        self, scope: Scope, node: onnx.NodeProto, opset: int, schema: defs.OpSchema | None
    ) -> None:
        own = node.name or next(iter(node.output), "")
        super().__init__(scope.builder, f"{scope.id}/{node.op_type}" if scope.id else own)
        self.scope = scope
        self.node = node
        self.opset = opset
        self.inputs = tuple(map(scope.tensor, node.input))
        self._schema = schema
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        if schema is not None:
            self._check(schema)

    @property
    def kind(self) -> str:
        return self.node.op_type

    def input(self, index: int) -> str:
        """An input's name, or "" if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def constant(self, index: int) -> Array | None:
        return self.builder.constants.get(self.input(index))

    def wants(self, index: int) -> bool:
        """Whether the node has this output."""
        return any(self.node.output[index : index + 1])

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self._attributes:
            return default
        value = helper.get_attribute_value(self._attributes[name])
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return array_of(value, self.scope.source.file)
        if isinstance(value, list):
            value = tuple(x.decode() if isinstance(x, bytes) else x for x in value)
        value = value.decode() if isinstance(value, bytes) else value
        if self._schema is None and default is not None and type(value) is not type(default):
            raise self.malformed(f"has an attribute {name!r} of the wrong type")
        return value

    def required(self, name: str, kind: type) -> Any:
        """An attribute with no default, of an operator that ONNX has no schema for."""
        if name not in self._attributes:
            raise self.malformed(f"lacks its attribute {name!r}")
        return self.attribute(name, kind())

    def listed(self, name: str, index: int) -> str | Array:
        """Integers that are an attribute in early opsets, and an input in later ones."""
        values = self.attribute(name)
        return self.input(index) if values is None else np.array(values, np.int64)

    def expand(self) -> tuple[str, ...]:
        """Adds the body that ONNX defines for the operator."""
        if self._schema is None or not functions.has_body(self._schema):
            raise UnsupportedForm
        model = functions.expanded(self.node, self._schema, self.opset, self.scope.types)
        source = OnnxSource(None)
        opsets = self.scope.opsets | functions.opsets_of(model)
        body = Scope(source, self.builder, opsets, TensorTypes(model), id=self.id)
        body.names.update(zip(self.node.input, self.inputs, strict=True))
        body.walk(model.graph)
        if source.refusals:
            raise UnsupportedForm(f"(which needs {' and '.join(source.refusals)})")
        return tuple(map(body.tensor, self.node.output))

    def malformed(self, cause: str) -> ModelError:
        return ModelError(f"The {self.kind} node {self.id!r} {cause}. Export the model again.")

    def _check(self, schema: defs.OpSchema) -> None:
        if not schema.min_input <= len(self.inputs) <= schema.max_input:
            raise self.malformed(f"has {len(self.inputs)} inputs")
        if not schema.min_output <= len(self.node.output) <= schema.max_output:
            raise self.malformed(f"has {len(self.node.output)} outputs")
        optional = defs.OpSchema.FormalParameterOption.Optional
        for index, formal in enumerate(schema.inputs):
            if formal.option != optional and not self.input(index):
                raise self.malformed(f"lacks its input {formal.name}")
        declared: dict[str, Any] = schema.attributes
        for name, attribute in self._attributes.items():
            if name not in declared or attribute.type != int(declared[name].type):
                raise self.malformed(f"has an attribute {name!r} that opset {self.opset} does not")
        for name, declaration in declared.items():
            if declaration.required and name not in self._attributes:
                raise self.malformed(f"lacks its attribute {name!r}")
