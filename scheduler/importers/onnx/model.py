"""Reads an ONNX file."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner, version_converter

from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.scheduler.importers.onnx import operators  # noqa: F401
from edgepool.scheduler.importers.onnx.functions import TensorTypes, opsets_of
from edgepool.scheduler.importers.onnx.ordering import sort_nodes
from edgepool.scheduler.importers.onnx.raw_data import thinned_model
from edgepool.scheduler.importers.onnx.scope import NONSTANDARD, OnnxSource, Scope
from edgepool.scheduler.importers.onnx.table_models import as_numeric
from edgepool.scheduler.importers.onnx.values import initializers, port_of

FIRST_OPSET = 7
_RETIRED_DOMAIN = "edgepool.retired"
_TUNED_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def read_onnx(file: Path) -> FrozenGraph:
    try:
        model = onnx.load_model_from_string(thinned_model(file))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise ModelError(
            "It is not an ONNX or TFLite model, or is cut short. Export or fetch it again."
        )
    return convert(model, file)


def convert(model: onnx.ModelProto, file: Path | None = None) -> FrozenGraph:
    """Changes `model` in place. Without a `file`, it cannot have external data."""
    if any(node.domain in _TUNED_DOMAINS for node in model.graph.node):
        raise ModelError(
            "ONNX Runtime has rewritten it for one processor's memory layout (NCHWc or NHWC). "
            "Give the original model, or one optimised at ORT_ENABLE_EXTENDED or below."
        )
    sort_nodes(model.graph)
    for function in model.functions:
        sort_nodes(function)
    model = _modernised(model)
    schemas = as_numeric(model)
    graph, source = model.graph, OnnxSource(file)
    constants = {values.name for values, _ in initializers(graph)}
    made = [name for node in graph.node for name in node.output]
    builder = GraphBuilder([*constants, *made, *(value.name for value in graph.input)])
    scope = Scope(source, builder, opsets_of(model), TensorTypes(model), keeps_names=True)
    for value in graph.input:
        if value.name not in constants:
            scope.names[value.name] = builder.placeholder()
            with source.refusals.collecting(f"the input {value.name!r}"):
                scope.names[value.name] = builder.input(port_of(value, schemas.get(value.name)))
    ports = {}
    for value in graph.output:
        with source.refusals.collecting(f"the output {value.name!r}"):
            ports[value.name] = port_of(value, schemas.get(value.name))
    scope.walk(graph)
    source.refusals.raise_if_any()
    return builder.graph(list(ports.values()))


def _modernised(model: onnx.ModelProto) -> onnx.ModelProto:
    """At an opset that the operators are written for, with the model's own functions inlined."""
    opset, latest = opsets_of(model).get("", FIRST_OPSET), onnx.defs.onnx_opset_version()
    if opset > latest:
        raise ModelError(
            f"It has opset {opset}. Export it with one up to {latest}, or upgrade the onnx package."
        )
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        return _upgraded(model) if opset < FIRST_OPSET else model
    except (RuntimeError, onnx.checker.ValidationError, version_converter.ConvertError) as error:
        raise ModelError(
            f"Its functions, or its opset {opset}, cannot be converted: {error}. "
            f"Export it with an opset from {FIRST_OPSET}."
        ) from None


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's converter refuses retired operators, so they pass through it in another domain."""
    for node in model.graph.node:
        if not node.domain and node.op_type in NONSTANDARD:
            node.domain = _RETIRED_DOMAIN
    model.opset_import.add(domain=_RETIRED_DOMAIN, version=1)
    model = version_converter.convert_version(model, FIRST_OPSET)
    for node in model.graph.node:
        node.domain = node.domain.removeprefix(_RETIRED_DOMAIN)
    return model
