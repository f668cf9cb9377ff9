"""What the ONNX and TFLite importers share: operator tables, refusals, and adding layers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder, Source

Results: TypeAlias = str | tuple[str, ...]
S = TypeVar("S")
Operator: TypeAlias = Callable[[S], Results]


class UnsupportedForm(Exception):
    """edgepool does not run this form. The text follows the operator's name: "in cubic mode"."""


class OperatorTable(dict[str, Operator[S]], Generic[S]):
    """For each operator of a format, a function that adds its layers and returns its outputs."""

    def register(self, *names: str, prefix: str = "") -> Callable[[Operator[S]], Operator[S]]:
        def add(function: Operator[S]) -> Operator[S]:
            self.update({prefix + name: function for name in names})
            return function

        return add


class Refusals(dict[str, None]):
    """What a model uses and edgepool does not run, so that one message can list it all."""

    @contextlib.contextmanager
    def collecting(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedForm as form:
            self[f"{what} {form}".strip()] = None

    def raise_if_any(self) -> None:
        if self:
            raise ModelError(
                f"It uses what edgepool does not run: {', '.join(self)}. "
                "Export the model without these; docs/operators.md lists what runs."
            )


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


class OperatorContext:
    """Adds the layers for one operator of a model file. Their ids all start with `id`."""

    def __init__(self, builder: GraphBuilder, id: str) -> None:
        self.builder = builder
        self.id = id

    def add(self, layer: layers.Layer, *inputs: Source) -> str:
        return self.add_many(layer, 1, *inputs)[0]

    def add_many(self, layer: layers.Layer, count: int, *inputs: Source) -> tuple[str, ...]:
        given = list(inputs)
        while given and not isinstance(given[-1], np.ndarray) and not given[-1]:
            given.pop()
        return self.builder.add(layer, given, self.id, count)

    def unary(self, operation: str, x: Source) -> str:
        return self.add(layers.ElementwiseUnary(operation), x)

    def binary(self, operation: str, x: Source, y: Source) -> str:
        return self.add(layers.ElementwiseBinary(operation), x, y)

    def biased(self, x: str, bias: str) -> str:
        """Adds a bias that may be left out."""
        return self.binary("Add", x, bias) if bias else x

    def normalised(self, x: str, norm: str) -> str:
        """`x / norm`, or `x` itself where the norm is 0."""
        is_zero = self.binary("Equal", norm, self.number(0, x))
        return self.binary("Div", x, self.add(layers.Where(), is_zero, self.number(1, x), norm))

    def activation(self, function: str, x: Source, a: float = 0.0, b: float = 0.0) -> str:
        return self.add(layers.Activation(function, a, b), x)

    def cast(self, x: Source, dtype: str) -> str:
        return self.add(layers.Cast(dtype), x)

    def number(self, value: float, like: str) -> str:
        """A constant in the type of a tensor."""
        return self.add(layers.Cast(), np.array(value), like)

    def reshape(self, x: Source, *sides: int) -> str:
        return self.add(layers.Reshape(), x, integers(*sides))

    def entry(self, x: Source, index: int, axis: int = 0) -> str:
        return self.add(layers.Gather(axis), x, np.array(index, np.int64))

    def places_of_nonzero(self, x: str) -> str:
        """The flat indices, as [count, 1], of the elements that are not zero."""
        padded, count = self.add_many(layers.NonZero(), 2, x)
        return self.add(layers.Slice(), padded, integers(0), count)

    def indices_of_nonzero(self, x: str) -> str:
        """The coordinates, as [count, rank], of the elements that are not zero."""
        return self.add(layers.Unravel(), self.places_of_nonzero(x), self.add(layers.ShapeOf(), x))
