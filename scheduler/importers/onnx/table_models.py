"""Finds what a model of `ai.onnx.ml` means by its ports: text, missing values and classes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.schema import Schema
from edgepool.scheduler.importers.onnx.text_codes import TextCodes, attribute_of

_Column: TypeAlias = tuple[str, int]
"""An input's name, and a place on its last axis."""

_OTHERS: _Column = ("", 0)
"""Stands for any number of columns that were computed."""

_SAME_COLUMNS = ("Identity", "Cast", "Reshape", "Flatten")
_MAX_COLUMNS = 2**20


def as_numeric(model: onnx.ModelProto) -> dict[str, Schema]:
    """Leaves the model with only tensors of numbers, and gives the schemas of its ports."""
    graph = model.graph
    if not any(node.domain == "ai.onnx.ml" for node in graph.node):
        return {}
    text = TextCodes(model)
    words = tuple(text.codes)
    constants = {
        tensor.name: numpy_helper.to_array(tensor).ravel()
        for tensor in graph.initializer
        if tensor.data_type in (TensorProto.INT32, TensorProto.INT64) and not tensor.external_data
    }
    flow = _ColumnFlow(model, constants, text)
    schemas = {
        value.name: Schema(words if value.name in text.texts else None, *flow.rules(value.name))
        for value in (*graph.input, *graph.output)
    }
    makers = {name: node for node in graph.node for name in node.output}
    labels = _labels(_maker(graph.output[0].name, makers), constants)
    is_text = graph.output[0].name in text.texts
    for value in graph.output:
        if is_map := value.name in makers and makers[value.name].op_type == "ZipMap":
            labels = attribute_of(makers[value.name], "classlabels_int64s", [])
            is_text = value.name in text.maps
            dims = graph.input[0].type.tensor_type.shape.dim if graph.input else ()
            shape = [
                (dims[0].dim_value or dims[0].dim_param or None) if dims else None,
                len(labels),
            ]
            value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.UNDEFINED, shape))
        if is_map or (len(graph.output) == 2 and value.name != graph.output[0].name):
            classes = tuple(words[label] if is_text else str(label) for label in labels)
            maker = _maker(value.name, makers)
            voters = len(attribute_of(maker, "vectors_per_class", ()))
            is_pairwise = voters > 0 and not attribute_of(maker, "prob_a")
            if classes and not (is_pairwise and voters > 2):
                schemas[value.name] = Schema(classes=classes, is_inverted=is_pairwise)
    return schemas


def _maker(name: str, makers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto:
    """The node that computes a tensor, behind those that only change its form."""
    node = onnx.NodeProto()
    for _ in makers:
        node = makers.get(name, onnx.NodeProto())
        if node.op_type not in (*_SAME_COLUMNS, "ZipMap") or not node.input:
            break
        name = node.input[0]
    return node


def _labels(node: onnx.NodeProto, constants: Mapping[str, Array]) -> Sequence[int]:
    """The list that a node picks a class from."""
    if node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in constants:
        return list(constants[node.input[0]])
    labels = attribute_of(node, "classlabels_ints") or attribute_of(node, "classlabels_int64s", [])
    return list(labels)


class _ColumnFlow:
    """Follows each input column through the nodes that only move it, to those that use it."""

    def __init__(
        self, model: onnx.ModelProto, constants: Mapping[str, Array], text: TextCodes
    ) -> None:
        self._constants, self._text = constants, text
        self._is_booster = model.producer_name == "OnnxMLTools"
        self._held: dict[str, list[_Column]] = {}
        self._scaled: set[str] = set()
        self._tested: set[str] = set()
        self._required: set[_Column] = set()
        self._categories: dict[_Column, tuple[int, ...]] = {}
        for value in model.graph.input:
            dims = value.type.tensor_type.shape.dim
            if len(dims) in (1, 2) and (width := dims[1].dim_value if dims[1:] else 1):
                self._held[value.name] = [(value.name, i) for i in range(min(width, _MAX_COLUMNS))]
        self._inputs = dict(self._held)
        for node in model.graph.node:
            self._follow(node)
        for value in model.graph.output:
            self._required.update(self._held.get(value.name, ()))

    def rules(self, name: str) -> tuple[tuple[int, ...], tuple[tuple[int, tuple[int, ...]], ...]]:
        """An input's optional columns, and its columns' categories."""
        columns = self._inputs.get(name, ())
        return (
            tuple(column[1] for column in columns if column not in self._required),
            tuple((x[1], self._categories[x]) for x in columns if x in self._categories),
        )

    def _follow(self, node: onnx.NodeProto) -> None:
        if (moved := self._moved(node)) is not None:
            self._held[node.output[0]] = moved
            if node.op_type == "Scaler" or self._scaled.intersection(node.input):
                self._scaled.add(node.output[0])
            return
        columns = [column for name in _read(node) for column in self._held.get(name, ())]
        if not self._takes_missing(node):
            self._required.update(columns)
        is_strict = node.op_type == "OneHotEncoder" and not attribute_of(node, "zeros", 1)
        if is_strict and not self._scaled.intersection(node.input):
            self._categories |= dict.fromkeys(columns, tuple(attribute_of(node, "cats_int64s", ())))

    def _moved(self, node: onnx.NodeProto) -> list[_Column] | None:
        kind, parts = node.op_type, [self._held.get(name) for name in node.input]
        is_last_axis = attribute_of(node, "axis") in (1, -1)
        if kind == "Concat" and is_last_axis and node.output:
            return [column for part in parts for column in part or [_OTHERS]][:_MAX_COLUMNS]
        if not parts or parts[0] is None or not node.output:
            return None
        if kind == "Cast":  # A NaN does not survive as an integer.
            if attribute_of(node, "to") not in (TensorProto.FLOAT, TensorProto.DOUBLE):
                self._required.update(parts[0])
            return parts[0]
        if kind in ("Identity", "Scaler") or (kind in _SAME_COLUMNS and len(parts[0]) == 1):
            return parts[0]
        if kind == "ArrayFeatureExtractor" or (kind == "Gather" and is_last_axis):
            places = self._constants.get(node.input[-1])
            if places is not None and _OTHERS not in parts[0]:
                return [parts[0][place] for place in places.tolist()]
        return None

    def _takes_missing(self, node: onnx.NodeProto) -> bool:
        """Exporters drop the directions for missing values of scikit-learn's own forests."""
        kind, is_text = node.op_type, bool(self._text.texts.intersection(node.input))
        if kind.startswith("TreeEnsemble"):
            lists = {attribute.name: attribute for attribute in node.attribute}
            if (directions := lists.get("nodes_missing_value_tracks_true")) is None:
                return False
            is_xgboost = "nodes_modes" in lists and b"BRANCH_LT" in lists["nodes_modes"].strings[:1]
            return self._is_booster or is_xgboost or bool(np.any(np.array(directions.ints)))
        if kind == "Imputer":
            return math.isnan(attribute_of(node, "replaced_value_float", 0.0))
        if kind == "OneHotEncoder" and attribute_of(node, "zeros", 1):
            return is_text
        if kind in ("OneHotEncoder", "LabelEncoder") and is_text:
            keys = attribute_of(node, "cats_int64s") or attribute_of(node, "keys_int64s", ())
            is_known = self._text.codes.get("") in keys
        else:
            is_known = kind == "IsNaN" or np.isnan(attribute_of(node, "keys_floats", ())).any()
        if is_known:
            self._tested.update(node.input)
        is_replaced = kind == "Where" and node.input[-1] in self._tested
        return bool(is_known or is_replaced or kind == "Shape")


def _read(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read(inner)
