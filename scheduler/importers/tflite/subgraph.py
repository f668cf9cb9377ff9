"""Walks the operators of a subgraph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Shape
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.scheduler.importers.context import (
    OperatorContext,
    OperatorTable,
    Refusals,
    UnsupportedForm,
)
from edgepool.scheduler.importers.tflite.tensors import FileTensor, entry, names_of, vector

OPERATORS: OperatorTable[TfliteContext] = OperatorTable()
operator = OPERATORS.register

MAX_OPERATORS = 100_000
_BUILT_IN = names_of(tflite.BuiltinOperator)
_NO_OPTIONS = b"\x04\x00\x04\x00\x04\x00\x00\x00"
"""A table with no fields, after its four bytes of vtable."""

ACTIVATIONS = {
    "NONE": None,
    "RELU": layers.Activation("ReLu"),
    "RELU_N1_TO_1": layers.Activation("BoundedReLu", 1.0, -1.0),
    "RELU6": layers.Activation("BoundedReLu", 6.0, 0.0),
    "TANH": layers.Activation("TanH", 1.0, 1.0),
}


@dataclass
class TfliteSource:
    """What all the subgraphs of a model share."""

    model: Any
    content: bytes
    refusals: Refusals
    operators: int = 0


class Subgraph:
    def __init__(self, source: TfliteSource, index: int, builder: GraphBuilder) -> None:
        self.source = source
        self.builder = builder
        self._table = entry(source.model, "Subgraphs", index)
        self.inputs: list[int] = vector(self._table, "Inputs").tolist()
        self.outputs: list[int] = vector(self._table, "Outputs").tolist()
        self._tensors: dict[int, FileTensor] = {}
        self._names: dict[int, str] = {}

    def walk(self, inputs: Sequence[str]) -> list[str]:
        """Adds the subgraph's layers on the given tensors, and gives its outputs."""
        self._names = dict(zip(self.inputs, inputs, strict=True))
        self.source.operators += self._table.OperatorsLength() + 1
        if self.source.operators > MAX_OPERATORS:
            raise ModelError(f"It has over {MAX_OPERATORS:,} operators.")
        for place in range(self._table.OperatorsLength()):
            table = self._table.Operators(place)
            kind, outputs = self._kind(table), vector(table, "Outputs").tolist()
            results: str | Sequence[str] | None = None
            with self.source.refusals.collecting(kind):
                if kind not in OPERATORS:
                    raise UnsupportedForm
                results = OPERATORS[kind](TfliteContext(self, table, kind))
            if results is None:
                results = [self.builder.placeholder()] * len(outputs)
            results = [results] if isinstance(results, str) else results
            self._names.update(zip(outputs, results, strict=True))
        return [self.stored(index) for index in self.outputs]

    def name_of(self, index: int) -> str:
        name: bytes = entry(self._table, "Tensors", index).Name() or b""
        return name.decode(errors="replace")

    def tensor(self, index: int) -> FileTensor:
        if index not in self._tensors:
            self._tensors[index] = FileTensor.read(entry(self._table, "Tensors", index))
        return self._tensors[index]

    def stored(self, index: int) -> str:
        """The graph's name for a tensor in its stored type. A constant is added on first use."""
        if index not in self._names:
            tensor = self.tensor(index)
            values = tensor.values(self.source.model, self.source.content)
            if values is None:
                raise ModelError(f"Nothing computes {tensor.name!r} before it is read.")
            self._names[index] = self.builder.constant(values)
        return self._names[index]

    def _kind(self, table: Any) -> str:
        code = entry(self.source.model, "OperatorCodes", table.OpcodeIndex())
        if code.BuiltinCode() == tflite.BuiltinOperator.CUSTOM:
            return str((code.CustomCode() or b"CUSTOM").decode(errors="replace"))
        return _BUILT_IN.get(code.BuiltinCode(), f"built-in operator {code.BuiltinCode()}")


class TfliteContext(OperatorContext):
    """Gives an operator's function its inputs, by their place in the operator, and its options."""

    def __init__(self, subgraph: Subgraph, table: Any, kind: str) -> None:
        self.inputs: list[int] = vector(table, "Inputs").tolist()
        self.outputs: list[int] = vector(table, "Outputs").tolist()
        # The converter names a fused operator after all its parts.
        name = subgraph.name_of(self.outputs[0]).partition(";")[0]
        super().__init__(subgraph.builder, name or kind)
        self.subgraph = subgraph
        self.table = table
        self.kind = kind

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] >= 0

    def tensor(self, place: int) -> FileTensor:
        return self.subgraph.tensor(self.inputs[place])

    def output(self, place: int = 0) -> FileTensor:
        return self.subgraph.tensor(self.outputs[place])

    def options(self, name: str) -> Any:
        """The table `<name>Options`, with its defaults if the operator has none."""
        kind, union = f"{name}Options", self.table.BuiltinOptions()
        options = getattr(tflite, kind)()
        if union and self.table.BuiltinOptionsType() == getattr(tflite.BuiltinOptions, kind):
            options.Init(union.Bytes, union.Pos)
        else:
            options.Init(_NO_OPTIONS, 4)
        return options

    def raw(self, place: int) -> str:
        """An input as it is stored, or "" if it is left out."""
        if not self.has(place):
            return ""
        self.tensor(place).check_type()
        return self.subgraph.stored(self.inputs[place])

    def axes(self, place: int) -> list[int]:
        if (values := self.builder.constants.get(self.raw(place))) is None:
            raise UnsupportedForm("with axes that are not constant")
        return [int(value) for value in values.reshape(-1)]

    def real(self, place: int, order: Shape | None = None) -> str:
        """An input's real values, with its axes in the given order."""
        x = self.raw(place)
        x = self.add(layers.Transpose(order), x) if order else x
        if not x or (quantisation := self.tensor(place).quantisation) is None:
            return x
        axis = order.index(quantisation.axis or 0) if order else quantisation.axis or 0
        return self.convert(layers.Dequantize(axis), x, *quantisation.arrays())

    def bias(self, place: int, x: int, weights: int) -> str:
        """A bias's real values. As in LiteRT, its scale is the product of the factors' scales."""
        first, second = self.tensor(x).quantisation, self.tensor(weights).quantisation
        if not (self.has(place) and first and second):
            return self.real(place)
        scale = np.float32(first.scale) * second.arrays()[0]
        return self.convert(layers.Dequantize(0), self.raw(place), np.asarray(scale))

    def stored(self, y: str, options: Any = None, place: int = 0) -> str:
        """Applies any activation that `options` fuse, and quantises as the output requires."""
        if options is not None and (activation := self.fused(options)):
            y = self.add(activation, y)
        if (quantisation := self.output(place).quantisation) is None:
            return y
        return self.convert(layers.Quantize(quantisation.axis or 0), y, *quantisation.arrays())

    def fused(self, options: Any) -> layers.Activation | None:
        code = options.FusedActivationFunction()
        name = names_of(tflite.ActivationFunctionType).get(code, code)
        if name not in ACTIVATIONS:
            raise UnsupportedForm(f"with the activation {name}")
        return ACTIVATIONS[name]

    def convert(self, layer: layers.Layer, *inputs: str | np.ndarray) -> str:
        """Adds a Quantize or Dequantize under a suffixed id, so the main layer keeps its own."""
        return self.builder.add(layer, inputs, f"{self.id} ({layer.kind.lower()})")[0]
