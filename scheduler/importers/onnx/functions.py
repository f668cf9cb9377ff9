"""The bodies that the `onnx` package holds for composite operators."""

import functools
from collections.abc import Iterator

import onnx
from onnx import defs, helper, inliner, shape_inference

from edgepool.scheduler.importers.context import UnsupportedForm

_BODY_DOMAIN = "edgepool.body"


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in model.opset_import}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


class TensorTypes:
    """The type of each tensor of a model. Inference is slow, so it waits until one is asked for."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    def __getitem__(self, name: str) -> onnx.TypeProto:
        return self._inferred.get(name, onnx.TypeProto())

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto]:
        try:
            return dict(_declared(shape_inference.infer_shapes(self._model).graph))
        except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            return dict(_declared(self._model.graph))


def _declared(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _declared(attribute.g)
    for value in (*graph.output, *graph.value_info, *graph.input):
        if value.type.WhichOneof("value"):
            yield value.name, value.type
    for tensor in graph.initializer:
        yield tensor.name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims)


def expanded(
    node: onnx.NodeProto, schema: defs.OpSchema, opset: int, types: TensorTypes
) -> onnx.ModelProto:
    """A model that does the node's work with simpler operators, under the node's own names."""
    call = onnx.NodeProto()
    call.CopyFrom(node)
    given = {attribute.name for attribute in node.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    call.attribute.extend(default for default in defaults if default.name)
    function = _function(call, schema, opset, types)
    call.domain = function.domain = _BODY_DOMAIN
    function.name = call.op_type
    inputs = [helper.make_value_info(n, types[n]) for n in dict.fromkeys(node.input) if n]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([call], "body", inputs, outputs),
        opset_imports=[*function.opset_import, helper.make_opsetid(_BODY_DOMAIN, 1)],
        functions=[function],
    )
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise UnsupportedForm(f"in this form ({error})") from None


def _function(
    node: onnx.NodeProto, schema: defs.OpSchema, opset: int, types: TensorTypes
) -> onnx.FunctionProto:
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    try:
        if fixed:
            body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        else:
            known = [types[name].SerializeToString() for name in node.input]
            build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
            body = build(version, node.SerializeToString(), known)
    except (RuntimeError, shape_inference.InferenceError) as error:
        raise UnsupportedForm(f"in this form ({error})") from None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedForm("on these types, or on tensors whose type the model leaves unknown")
    return function
