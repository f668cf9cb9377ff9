"""Reads an ONNX file."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner, version_converter

from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.scheduler.importers.onnx import operators  # noqa: F401
from edgepool.scheduler.importers.onnx.functions import Types, opsets_of
from edgepool.scheduler.importers.onnx.scope import Reading, Scope
from edgepool.scheduler.importers.onnx.values import initializers, port_of
from edgepool.scheduler.importers.site import computed_input

FIRST_OPSET = 7


def read_onnx(content: bytes, file: Path) -> FrozenGraph:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise ModelError(
            "It is not an ONNX or TFLite model, or is cut short. Export or fetch it again."
        )
    return convert(model, file)


def convert(model: onnx.ModelProto, file: Path | None = None) -> FrozenGraph:
    """A model that came from no `file` cannot have external data."""
    model = _modernised(model)
    graph, reading = model.graph, Reading(file)
    constants = {values.name for values, _ in initializers(graph)}
    made = [name for node in graph.node for name in node.output]
    builder = GraphBuilder([*constants, *made, *(value.name for value in graph.input)])
    scope = Scope(reading, builder, opsets_of(model), Types(model), keeps_names=True)
    for value in graph.input:
        if value.name not in constants:
            scope.names[value.name] = builder.placeholder()
            with reading.missing.noting(f"the input {value.name!r}"):
                scope.names[value.name] = computed_input(builder, port_of(value))
    ports = {}
    for value in graph.output:
        with reading.missing.noting(f"the output {value.name!r}"):
            ports[value.name] = port_of(value)
    scope.halves = {name for name, port in ports.items() if port.dtype == "float16"}
    scope.walk(graph)
    reading.missing.refuse()
    return builder.graph(list(ports.values()))


def _modernised(model: onnx.ModelProto) -> onnx.ModelProto:
    """At an opset that the operators are written for, with the model's own functions inlined."""
    opset, latest = opsets_of(model).get("", FIRST_OPSET), onnx.defs.onnx_opset_version()
    if opset > latest:
        raise ModelError(f"It has opset {opset}. Export it with one up to {latest}.")
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        return (
            version_converter.convert_version(model, FIRST_OPSET) if opset < FIRST_OPSET else model
        )
    except (RuntimeError, onnx.checker.ValidationError, version_converter.ConvertError) as error:
        raise ModelError(
            f"Its functions, or its opset {opset}, cannot be converted: {error}. "
            f"Export it with an opset from {FIRST_OPSET}."
        ) from None
