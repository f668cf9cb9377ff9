"""Builds a model from layers, or loads one and extends it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from edgepool.hub import model_file
from edgepool.ops import layers
from edgepool.ops.errors import ModelError
from edgepool.ops.graph import frozen
from edgepool.ops.graph.builder import GraphBuilder, Source
from edgepool.ops.graph.frozen import Port
from edgepool.ops.graph.passes import optimise
from edgepool.ops.layers import Activation, Layer
from edgepool.ops.layers.base import Layout
from edgepool.ops.layers.windows import Padding
from edgepool.ops.wire import is_numeric
from edgepool.scheduler.importers.cached import cached_model

Operand: TypeAlias = str | ArrayLike
"""A tensor's name or a constant. Python floats, alone or in lists, become float32."""

Fused: TypeAlias = str | tuple[str, float] | tuple[str, float, float] | Activation | None
"""An activation by name, or as (name, a, b)."""

Sides: TypeAlias = int | Sequence[int]
Pads: TypeAlias = int | Sequence[int] | Literal["SameUpper", "SameLower"]
"""One count for all sides, or (top, bottom, left, right)."""


class Graph:
    """Each method adds a layer and returns the name of its output, which later layers take."""

    def __init__(self) -> None:
        self._builder = GraphBuilder()
        self._outputs: list[Port] = []
        self._loaded: tuple[Port, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Graph:
        """The model's tensors keep their names. Its outputs hold until `output` is first called."""
        loaded, self = cached_model(model_file(path)), cls()
        self._builder.extend(loaded)
        self._loaded = loaded.outputs
        return self

    @property
    def inputs(self) -> list[str]:
        return [port.name for port in self._builder.inputs]

    @property
    def outputs(self) -> list[str]:
        return [port.name for port in self._outputs or self._loaded]

    def input(
        self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = "float32"
    ) -> str:
        """A size given as a name, None or -1 may vary from run to run."""
        sizes = (None if n == -1 else n for n in shape)
        dims = tuple(n if n is None or isinstance(n, str) else int(n) for n in sizes)
        return self._builder.input(Port(name, _type_name(dtype), dims))

    def output(self, name: str, tensor: str | None = None) -> str:
        """Makes `tensor` an output called `name`. A tensor's own name may be given alone."""
        if tensor not in (None, name):
            self._builder.rename(tensor, name, fresh=False)
        if name not in [port.name for port in self._outputs]:
            self._outputs.append(next((p for p in self._loaded if p.name == name), Port(name)))
        return name

    def add(self, layer: Layer, *inputs: Operand | None, name: str | None = None) -> str:
        """Any layer of `edgepool.ops.layers`. `name` is its id in plans and profiles."""
        id = name or f"{type(layer).__name__}_{len(self._builder.nodes)}"
        return self._builder.add(layer, [_source(x) for x in inputs], id)[0]

    def activation(self, x: Operand, function: str, a: float = 0.0, b: float = 0.0) -> str:
        return self.add(Activation(function, a, b), x)

    def elementwise_binary(
        self, x: Operand, y: Operand, operation: str, activation: Fused = None
    ) -> str:
        return self.add(layers.ElementwiseBinary(operation, _fused(activation)), x, y)

    def elementwise_unary(self, x: Operand, operation: str) -> str:
        return self.add(layers.ElementwiseUnary(operation), x)

    def cast(self, x: Operand, dtype: DTypeLike) -> str:
        return self.add(layers.Cast(_type_name(dtype)), x)

    def l2_normalization(self, x: Operand, eps: float = 1e-12, layout: Layout = "NCHW") -> str:
        return self.add(layers.L2Normalization(eps, layout), x)

    def normalization(
        self,
        x: Operand,
        size: int,
        alpha: float = 1.0,
        beta: float = 1.0,
        k: float = 1.0,
        channel: Literal["Across", "Within"] = "Across",
        layout: Layout = "NCHW",
    ) -> str:
        return self.add(layers.Normalization(size, alpha, beta, k, channel, layout), x)

    def layer_normalization(
        self,
        x: Operand,
        scale: Operand | None = None,
        shift: Operand | None = None,
        axis: int = -1,
        eps: float = 1e-5,
    ) -> str:
        return self.add(layers.LayerNormalization(axis, eps), x, scale, shift)

    def softmax(self, x: Operand, axis: int = -1, log: bool = False) -> str:
        return self.add(layers.Softmax(axis, log), x)

    def arg_min_max(
        self,
        x: Operand,
        function: Literal["Max", "Min"],
        axis: int = -1,
        dtype: Literal["int32", "int64"] = "int32",
    ) -> str:
        return self.add(layers.ArgMinMax(function, axis, dtype), x)

    def reduce(self, x: Operand, function: Any, axes: Sides = (), keepdims: bool = False) -> str:
        """Sum, Mean, Max, Min, Product, L1, L2 or SumSquare, over all axes by default."""
        return self.add(layers.Reduce(function, _integers(axes, 1), keepdims), x)

    def pooling2d(
        self,
        x: Operand,
        pool: Literal["Max", "Average", "L2"],
        kernel: Sides,
        stride: Sides = 1,
        padding: Pads = 0,
        rounding: Literal["Floor", "Ceiling"] = "Floor",
        padding_method: Literal["Exclude", "IgnoreValue"] = "Exclude",
        layout: Layout = "NCHW",
    ) -> str:
        window = _integers(kernel), _integers(stride), (), _padding(padding)
        return self.add(layers.Pooling2d(pool, *window, rounding, padding_method, layout), x)

    def convolution(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        stride: Sides = 1,
        padding: Pads = 0,
        dilation: Sides = 1,
        groups: int = 1,
        layout: Layout = "NCHW",
        activation: Fused = None,
    ) -> str:
        """Weights are [out, in / groups, h, w] for NCHW, and [out, h, w, in / groups] for NHWC."""
        window = _integers(stride), _integers(dilation), _padding(padding)
        layer = layers.Convolution(*window, groups, layout, _fused(activation))
        return self.add(layer, x, weights, bias)

    def fully_connected(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        transpose_weights: bool = False,
        activation: Fused = None,
    ) -> str:
        layer = layers.FullyConnected(transpose_weights, _fused(activation))
        return self.add(layer, x, weights, bias)

    def matmul(self, a: Operand, b: Operand) -> str:
        return self.add(layers.MatMul(), a, b)

    def gather(self, data: Operand, indices: Operand, axis: int = 0) -> str:
        return self.add(layers.Gather(axis), data, indices)

    def concat(self, tensors: Sequence[Operand], axis: int) -> str:
        return self.add(layers.Concat(axis), *tensors)

    def reshape(self, x: Operand, shape: Operand) -> str:
        """A side of 0 keeps the input's, and one of -1 takes what is left."""
        return self.add(layers.Reshape(), x, shape)

    def transpose(self, x: Operand, order: Sequence[int] | None = None) -> str:
        return self.add(layers.Transpose(None if order is None else _integers(order, 1)), x)

    def build(self) -> frozen.FrozenGraph:
        """The graph as it travels, after the passes."""
        if not self.outputs:
            raise ModelError("The graph has no outputs. Name one with output(name, tensor).")
        return optimise(self._builder.graph(self._outputs or self._loaded))


Model: TypeAlias = str | os.PathLike[str] | Graph | frozen.FrozenGraph


def as_graph(model: Model) -> frozen.FrozenGraph:
    if isinstance(model, frozen.FrozenGraph):
        return model
    if not isinstance(model, Graph | str | os.PathLike):
        raise ModelError(
            f"A model is a path, an hf:// address or a Graph, not {type(model).__name__}."
        )
    return model.build() if isinstance(model, Graph) else cached_model(model_file(model))


def _source(operand: Operand | None) -> Source:
    if operand is None or isinstance(operand, str):
        return operand
    array = np.array(operand)  # A copy, so that the caller may go on to change theirs.
    is_python_float = array.dtype == np.float64 and not hasattr(operand, "dtype")
    return array.astype(np.float32) if is_python_float else array


def _fused(activation: Fused) -> Activation | None:
    if isinstance(activation, str):
        return Activation(activation)
    return Activation(*activation) if isinstance(activation, tuple | list) else activation


def _type_name(dtype: DTypeLike) -> str:
    with contextlib.suppress(TypeError):
        if is_numeric(np.dtype(dtype)):
            return np.dtype(dtype).name
    raise ModelError(f"A tensor must hold numbers or booleans, such as float32, not {dtype!r}.")


def _integers(given: Sides, repeats: int = 2) -> tuple[int, ...]:
    """Python's or NumPy's integers. One alone is repeated."""
    array = np.asarray(given)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ModelError(f"Give an integer or a list of integers, not {given!r}.")
    return tuple(array.tolist()) if array.ndim else (int(array),) * repeats


def _padding(pads: Pads) -> Padding:
    if isinstance(pads, str) and pads in ("SameUpper", "SameLower"):
        return "SameUpper" if pads == "SameUpper" else "SameLower"
    if isinstance(pads, str) or len(counts := _integers(pads, 4)) % 2:
        raise ModelError(
            f"Padding is a count, (top, bottom, left, right) or SameUpper, not {pads!r}."
        )
    return tuple(zip(counts[::2], counts[1::2], strict=True))
