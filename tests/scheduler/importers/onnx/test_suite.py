"""ONNX's own node tests, through `edgepool.onnx_backend`."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import edgepool
from edgepool.ops.errors import Refused

PLAIN_TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "efd?bhiqBHIQ"}
REFUSED = Path(__file__).with_name("refused_cases.txt")
NOISY = {"test_dft_inverse": 2e-7, "test_dft_inverse_opset19": 2e-7}
"""Where the true value is 0, these expect NumPy's rounding noise of 1.9e-7 to within 1e-7."""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def is_plain(case):
    ports = (*case.model.graph.input, *case.model.graph.output)
    return all(port.type.tensor_type.elem_type in PLAIN_TYPES for port in ports)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def matches(actual, expected, case):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, case.rtol, NOISY.get(case.name, case.atol), equal_nan=True)


def outcome(case, backends):
    try:
        prepared = edgepool.onnx_backend.prepare(case.model, backends=backends, threads=1)
        for inputs, outputs in case.data_sets:
            results = prepared.run([as_array(x) for x in inputs])
            pairs = zip(results, outputs, strict=True)
            if not all(matches(y, np.asarray(as_array(wanted)), case) for y, wanted in pairs):
                return "wrong"
    except Refused:
        return "refused"
    return "passed"


def refused(*backends):
    """`refused_cases.txt` names each case, after the backend that refuses it or "all"."""
    lines = map(str.split, REFUSED.read_text().splitlines())
    return {name for who, name in lines if who in backends}


@pytest.mark.parametrize(
    "backend",
    [
        "reference",
        "neon",
        pytest.param("opencl", marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
)
def test_each_case_passes_unless_it_is_listed_as_refused(cases, backend):
    outcomes = {case.name: outcome(case, backend) for case in cases}
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    found = {case.name for case in cases if is_plain(case) and outcomes[case.name] == "refused"}
    assert found == refused("all", backend)


def test_it_is_a_standard_backend():
    backend, x = edgepool.onnx_backend, np.array([-1, 2], np.float32)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA")
    outputs = backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])
    assert outputs[0].tolist() == outputs["y"].tolist() == [0, 2]
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    )
    assert backend.is_compatible(model)
    assert backend.run_model(model, {"x": x})[0].tolist() == [1, -2]
    model.graph.node[0].op_type = "Det"
    assert not backend.is_compatible(model)
