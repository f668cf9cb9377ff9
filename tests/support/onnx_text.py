"""Small ONNX models from their text form, held against ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.runtimes import onnx_runtime
from edgepool import onnx_backend
from edgepool.ops.graph import passes
from edgepool.scheduler.importers.onnx.model import convert
from tests.support.draws import RANDOM


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def build(nodes, inputs, constants=None, opset=18, outputs="y", functions=""):
    """`inputs` are arrays, whose first size is left open."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    header = f"<ir_version: 10, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} test () => ({outputs}) {{ {nodes} }} {functions}")
    for name, x in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        shape = [None, *x.shape[1:]][: x.ndim]
        model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    for name, value in (constants or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest value, or for integers within that many ops.

    Small outputs count as 0.01, as ONNX Runtime's sigmoid is itself off by 1e-7 near zero.
    """
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        tolerance *= float(np.abs(expected[np.isfinite(expected)]).max(initial=0.01))
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, tolerance)


def agree(model, inputs, backend="neon", tolerance=1e-5, optimise=False):
    """Runs the model on one backend alone, and gives its session."""
    expected = onnx_runtime(model.SerializeToString(), optimise)(inputs)
    session = onnx_backend.prepare(model, backends=backend, threads=1).session
    actual = session.run(inputs)
    for name, values in expected.items():
        assert_close(actual[name], values, tolerance)
    return session


def check(nodes, inputs, constants=None, backend="neon", tolerance=1e-5, **model):
    return agree(build(nodes, inputs, constants, **model), inputs, backend, tolerance)


def kinds(model):
    return [node.kind for node in passes.optimise(convert(model)).data_nodes]
