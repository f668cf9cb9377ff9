"""Rewrites a model that holds text so that it holds an int64 code for each different text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgepool.ops.errors import ModelError

_MOVERS = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
    | {"Concat", "Split", "Slice", "Gather", "ArrayFeatureExtractor", "Where"}
)
_READERS = ("LabelEncoder", "CategoryMapper", "OneHotEncoder", "Shape")


class TextCodes:
    """`texts` names the main graph's tensors of codes, and `maps` its maps whose keys are codes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.codes: dict[str, int] = {}
        self.maps: set[str] = set()
        self.texts = {x.name for x in graph.input if _element(x) == TensorProto.STRING}
        # All unknown texts share one code, so they can be looked up but not compared or given out.
        self._open = self.texts - {tensor.name for tensor in graph.initializer}
        for tensor in graph.initializer:
            if self._recode(tensor):
                self.texts.add(tensor.name)
        is_first_version = any(
            (x.domain, x.version) == ("ai.onnx.ml", 1) for x in model.opset_import
        )
        for node in graph.node:
            self._rewrite(node, is_first_version)
        for opset in model.opset_import:
            if opset.domain == "ai.onnx.ml":
                opset.version = max(opset.version, 2)
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.name in self.texts:
                value.type.tensor_type.elem_type = TensorProto.INT64
        if passed := [value.name for value in graph.output if value.name in self._open]:
            raise ModelError(f"Its output {passed[0]!r} copies input text. Use --keep for that.")

    def _coded(self, texts: Iterable[bytes]) -> list[int]:
        """scikit-learn's exporter writes a missing category as "nan"."""
        words = [text.decode() for text in texts]
        renamed = {} if "" in words else {"nan": ""}
        return [self.codes.setdefault(renamed.get(x, x), len(self.codes)) for x in words]

    def _recode(self, tensor: TensorProto) -> bool:
        if tensor.data_type != TensorProto.STRING:
            return False
        codes = np.array(self._coded(tensor.string_data), np.int64).reshape(tuple(tensor.dims))
        tensor.CopyFrom(numpy_helper.from_array(codes, tensor.name))
        return True

    def _rewrite(self, node: onnx.NodeProto, is_first_version: bool) -> None:
        kind, read = node.op_type, self.texts.intersection(node.input)
        if kind == "CategoryMapper" or (kind == "LabelEncoder" and is_first_version):
            _as_keys_and_values(node, bool(read))
            kind = node.op_type
        recoded = {a.name for a in node.attribute if a.HasField("t") and self._recode(a.t)}
        for attribute in node.attribute:
            if attribute.name.endswith("_strings") and node.domain:
                recoded.add(attribute.name)
                is_short = kind in ("LinearClassifier", "SVMClassifier")
                name = attribute.name.replace("strings", "ints" if is_short else "int64s")
                _assign(attribute, name, self._coded(attribute.strings))
        if kind == "LabelEncoder" and recoded & {"values_strings", "values_tensor"}:
            default = attribute_of(node, "default_string", b"_Unused")
            _drop(node, "default_int64")
            _assign(node.attribute.add(), "default_int64", self._coded([default])[0])
        elif kind == "Cast" and read and attribute_of(node, "to") == TensorProto.STRING:
            node.op_type = kind = "Identity"
            del node.attribute[:]
        if kind in _MOVERS and read:
            self.texts.update(node.output)
            self._open.update(node.output if self._open & read else ())
        elif recoded & {"values_strings", "values_tensor", "value", "classlabels_strings"}:
            (self.maps if kind == "ZipMap" else self.texts).update(node.output[:1])
        elif read and kind not in _READERS and not (kind == "Equal" and read - self._open):
            raise ModelError(
                f"It uses what edgepool does not run: {kind} on text. "
                "docs/operators.md lists what runs."
            )


def attribute_of(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _element(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _assign(attribute: onnx.AttributeProto, name: str, value: int | list[int]) -> None:
    kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
    attribute.CopyFrom(helper.make_attribute(name, value, attr_type=kind))


def _drop(node: onnx.NodeProto, *names: str) -> None:
    for attribute in [attribute for attribute in node.attribute if attribute.name in names]:
        node.attribute.remove(attribute)


def _as_keys_and_values(node: onnx.NodeProto, reads_text: bool) -> None:
    """Both older operators map either way, by the type of their input."""
    texts = attribute_of(node, "cats_strings") or attribute_of(node, "classes_strings", [])
    numbers = attribute_of(node, "cats_int64s", list(range(len(texts))))
    _drop(node, "cats_strings", "cats_int64s", "classes_strings")
    text_side, number_side = ("keys", "values") if reads_text else ("values", "keys")
    node.op_type = "LabelEncoder"
    node.attribute.add(name=f"{text_side}_strings", strings=texts)
    _assign(node.attribute.add(), f"{number_side}_int64s", numbers)
