"""Writes small TFLite files, and holds them against LiteRT."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import edgepool
from benchmarks.runtimes import litert
from tests.support.onnx_text import assert_close


@dataclass(eq=False)
class T:
    """A tensor. `role` is input, constant, state or result; a result's values are not used."""

    values: np.ndarray
    role: str = "constant"
    scale: object = None
    zero: int = 0
    axis: int = 0
    sparsity: object = None


def given(values, scale=None, zero=0):
    return T(np.asarray(values), "input", scale, zero)


def result(dtype=np.float32, scale=None, zero=0, shape=()):
    return T(np.zeros(shape, dtype), "result", scale, zero)


def i32(*values):
    return T(np.array(values, np.int32))


@dataclass
class Op:
    """`options` is a table's name without "Options", and its fields. `custom` is a custom one's."""

    kind: str
    inputs: list
    outputs: list = field(default_factory=lambda: [result()])
    options: tuple | None = None
    custom: bytes | None = None
    intermediates: tuple = ()


def write(path, *subgraphs):
    """Each subgraph is a list of operators, or that with its inputs and its outputs."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(model, *(s if isinstance(s, tuple) else (s,))) for s in subgraphs]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def _subgraph(model, operators, inputs=None, outputs=None):
    used = [t for op in operators for t in (*op.inputs, *op.outputs, *op.intermediates) if t]
    places = {t: place for place, t in enumerate(dict.fromkeys([*(inputs or ()), *used]))}
    graph = schema.SubGraphT()
    graph.tensors = [_tensor(model, t, f"t{place}") for t, place in places.items()]
    graph.inputs = [places[t] for t in inputs or places if inputs or t.role == "input"]
    graph.outputs = [places[t] for t in outputs or operators[-1].outputs]
    graph.operators = [_operator(model, op, places) for op in operators]
    return graph


def _tensor(model, t, name):
    tensor = schema.TensorT()
    tensor.name, tensor.shape, tensor.sparsity = name, list(t.values.shape), t.sparsity
    tensor.type = getattr(schema.TensorType, t.values.dtype.name.upper())
    tensor.isVariable = t.role == "state"
    if t.role == "constant":
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(getattr(t.sparsity, "stored", t.values).tobytes(), np.uint8)
        tensor.buffer = len(model.buffers)
        model.buffers.append(buffer)
    if t.scale is not None:
        tensor.quantization = parameters = schema.QuantizationParametersT()
        parameters.scale = np.atleast_1d(t.scale).tolist()
        parameters.zeroPoint = [t.zero] * len(parameters.scale)
        parameters.quantizedDimension = t.axis
    return tensor


def _operator(model, op, places):
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    if op.custom is None:
        code.builtinCode = getattr(schema.BuiltinOperator, op.kind)
    else:
        code.builtinCode, code.customCode = schema.BuiltinOperator.CUSTOM, op.kind
        operator.customOptions = list(op.custom)
    code.version = 2 if op.kind == "BROADCAST_TO" else 1  # It never had a first.
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operator.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    operator.inputs, operator.outputs, operator.intermediates = (
        [places.get(t, -1) for t in some] for some in (op.inputs, op.outputs, op.intermediates)
    )
    if op.options:
        name, fields = op.options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{name}Options")
        operator.builtinOptions = getattr(schema, f"{name}OptionsT")(**fields)
    return operator


def inputs_of(operators):
    used = dict.fromkeys(
        t for op in operators for t in (*op.inputs, *op.outputs, *op.intermediates) if t
    )
    return {f"t{place}": t.values for place, t in enumerate(used) if t.role == "input"}


def check(
    folder, main, *others, tolerance=1e-5, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", steps=0
):
    """On `neon` alone, within `tolerance` of LiteRT and `steps` of the reference's integers."""
    main = main if isinstance(main, list) else [main]
    path, inputs = write(folder / "model.tflite", main, *others), inputs_of(main)
    actual = edgepool.Session(path, "neon", 1).run(inputs)
    exact = edgepool.Session(path, "reference").run(inputs)
    for name, expected in litert(path, kernels)(inputs).items():
        assert_close(actual[name], expected, tolerance)
        assert_close(actual[name], exact[name], steps or 1e-5)
    return actual
