"""Validate, create, execute and rebind, alike on every backend."""

import dataclasses

import numpy as np
import pytest

from edgepool.ops import layers
from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.errors import BindingError, Unsupported
from edgepool.ops.runtime.registry import Backends, backend_class

X = np.array([[3, 4], [0, 2]], np.float32)
UNIT = [[0.6, 0.8], [0, 1]]


def op_of(layer, *inputs):
    lowering = Lowering()
    lowering.id = "the-id"
    layer.lower(lowering, *inputs)
    (op,) = lowering.ops
    return op


def buffer_of(device, array):
    buffer = device.allocate(array.nbytes).part(0, array.dtype, array.size)
    device.write(buffer, array)
    return buffer


def contents(buffer):
    array = np.empty(X.shape, np.float32)
    buffer.backend.read(buffer, array)
    buffer.backend.finish()
    return array


def bound(backend, layer, *constants):
    device = Backends(1)[backend]
    workload = device.create(op_of(layer, Tensor.new(FLOAT32, X.shape), *constants))
    inputs = [buffer_of(device, X)] + [None] * (len(workload.op.inputs) - 1)
    workload.bind(inputs, buffer_of(device, X * 0), device.allocate(workload.scratch_bytes + 1))
    return workload


@pytest.fixture
def workload(backend):
    return bound(backend, layers.L2Normalization())


def test_validation_gives_a_reason_and_allocates_nothing(fast_backend):
    validate, huge = backend_class(fast_backend).validate, (2**14, 2**14)
    assert validate(op_of(layers.Softmax(), Tensor.new("float32", huge))) is None
    doubles = op_of(layers.Softmax(), Tensor.new("float64", huge))
    assert "float64" in validate(doubles)
    assert backend_class("reference").validate(doubles) is None
    with pytest.raises(Unsupported, match=r"the-id.*float64"):
        Backends(1)[fast_backend].create(doubles)


def test_creation_counts_the_inputs(workload):
    twice = dataclasses.replace(workload.op, inputs=workload.op.inputs * 2)
    with pytest.raises(BindingError, match="does not take 2 inputs"):
        workload.backend.create(twice)


def test_execution_needs_buffers(workload):
    with pytest.raises(BindingError, match="no buffers"):
        workload.backend.create(workload.op).execute()


def test_execution_reports_under_a_stable_id(workload, backend):
    events = []
    for _ in range(2):
        workload.execute(events.append)
    assert [(event.id, event.backend) for event in events] == [("the-id", backend)] * 2
    assert events[0].start + events[0].seconds <= events[1].start
    np.testing.assert_allclose(contents(workload.output), UNIT, 1e-6)


def test_an_input_is_rebound(workload):
    workload.execute()
    workload.rebind_input(0, buffer_of(workload.backend, -X))
    workload.execute()
    np.testing.assert_allclose(-contents(workload.output), UNIT, 1e-6)


def test_an_output_is_rebound_and_the_inputs_stay(workload):
    old, inputs = workload.output, workload.inputs
    workload.rebind_output(buffer_of(workload.backend, X))
    workload.execute()
    np.testing.assert_allclose(contents(workload.output), UNIT, 1e-6)
    assert not contents(old).any()
    assert workload.inputs == inputs


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("misfit", ["short", "type", "foreign", "overlapping"])
def test_a_buffer_that_does_not_fit_leaves_the_old_binding(workload, side, misfit):
    buffer = {
        "short": lambda: buffer_of(workload.backend, X[0]),
        "type": lambda: buffer_of(workload.backend, X.astype(np.int32)),
        "foreign": lambda: buffer_of(Backends(1)["reference"], X),
        "overlapping": lambda: workload.output if side == "input" else workload.inputs[0],
    }[misfit]()
    before = workload.inputs, workload.output
    rebind = workload.rebind_output if side == "output" else lambda b: workload.rebind_input(0, b)
    with pytest.raises(BindingError, match="the-id"):
        rebind(buffer)
    assert (workload.inputs, workload.output) == before
    workload.execute()
    np.testing.assert_allclose(contents(workload.output), UNIT, 1e-6)


def test_packed_weights_are_not_rebound(backend):
    workload = bound(backend, layers.FullyConnected(), Tensor.of(X))
    with pytest.raises(BindingError, match="packed at creation"):
        workload.rebind_input(1, buffer_of(workload.backend, X))
    workload.execute()
    np.testing.assert_array_equal(contents(workload.output), X @ X)
