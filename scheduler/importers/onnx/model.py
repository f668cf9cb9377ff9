"""Reads an ONNX file and walks its nodes."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from edgepool.ops.building import GraphBuilder
from edgepool.ops.errors import ModelError
from edgepool.ops.graph import Graph, Port
from edgepool.scheduler.importers.onnx import operators  # noqa: F401
from edgepool.scheduler.importers.onnx.site import OPERATORS, NotSupported, Site


def read_onnx(content: bytes, file: Path) -> Graph:
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise ModelError(f"{file} is not an ONNX model, or is cut short. Export or fetch it again.")
    onnx.load_external_data_for_model(model, str(file.parent))
    return convert(model, str(file))


def convert(model: onnx.ModelProto, name: str) -> Graph:
    graph = model.graph
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    builder = GraphBuilder(output for node in graph.node for output in node.output)
    for tensor in graph.initializer:
        builder.constant(numpy_helper.to_array(tensor), tensor.name)
    for value in graph.input:
        if value.name not in builder.constants:
            builder.input(_port(value))
    missing: dict[str, None] = {}
    for node in graph.node:
        kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        known = len(builder.nodes)
        try:
            if kind not in OPERATORS:
                raise NotSupported
            made = OPERATORS[kind](Site(builder, node, opset))
        except NotSupported as form:
            missing[f"{kind} {form}".strip()] = None
            builder.defined.update(node.output)
            continue
        results = (made,) if isinstance(made, str) else made
        for result, output in zip(results, node.output, strict=False):
            if output:
                builder.rename(result, output, fresh=len(builder.nodes) > known)
    if missing:
        raise ModelError(
            f"{name} uses operators that edgepool does not run: {', '.join(missing)}. "
            "Export the model without them."
        )
    return builder.graph([_port(value) for value in graph.output])


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else None
    return Port(value.name, dtype, dims if tensor.HasField("shape") else None)
