"""Holds a device against the reference before it is trusted, since drivers do miscompile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.tensor import FLOAT32, Array, Shape, Tensor
from edgepool.ops.opencl.driver.entries import entry_name
from edgepool.ops.opencl.driver.source import source
from edgepool.ops.opencl.tuner import agree, first_that_fits
from edgepool.ops.opencl.workloads import variants
from edgepool.ops.runtime.backend import Workload

if TYPE_CHECKING:
    from edgepool.ops.opencl.backend import OpenCLBackend


def self_test(backend: OpenCLBackend) -> None:
    """Raises a `DeviceError` if the device fails. A pass holds until driver or kernels change."""
    random = np.random.default_rng(0)
    cases = [(op, variants(op, backend.device.hardware)) for op in _ops(random)]
    sources = [source(launch) for _, found in cases for launch in found[0].launches]
    name = entry_name("selftest", backend.programs.identity, "".join(sources))
    if read_entry(name):
        return
    for op, found in cases:
        inputs = [x.array if x.is_constant else _values(random, x.shape) for x in op.inputs]
        if not agree(_run(first_that_fits(backend, op, found), inputs), evaluate(op, inputs)):
            raise backend.device.failure(
                f"answers wrongly: its {op.id} differs from the reference. Update its driver."
            )
    write_entry(name, b"passed")


def _values(random: np.random.Generator, shape: Shape) -> Array:
    return random.standard_normal(shape, np.float32)


def _ops(random: np.random.Generator) -> list[p.Op]:
    """One op for each family of kernels that most models need."""

    def op(name: str, primitive: p.Primitive, shape: Shape, *constants: Shape) -> p.Op:
        weights = [Tensor.of(_values(random, sides)) for sides in constants]
        x, y = Tensor.new(FLOAT32, shape), Tensor.new(FLOAT32, shape)
        return p.Op(name, primitive, (x, *weights), y)

    window, image = p.Window((3, 3), before=(1, 1), after=(1, 1)), (2, 9, 13, 32)
    return [
        op("convolution", p.Convolution((), window, 1), image, (32, 3, 3, 32), (32,)),
        op("depthwise convolution", p.Convolution((), window, 32), image, (32, 3, 3, 1), (32,)),
        op("softmax", p.Softmax(log=False), (5, 101, 1)),
        op("sigmoid", p.Elementwise((p.Instruction("Sigmoid", (0,), FLOAT32),)), (301,)),
    ]


def _run(workload: Workload, inputs: Sequence[Array]) -> Array:
    backend, shape = workload.backend, workload.op.output.shape
    x, result = inputs[0], np.empty(shape, FLOAT32)
    given, output = (backend.allocate(x.nbytes).part(0, FLOAT32, x.size) for _ in range(2))
    backend.write(given, x)
    constants = [None] * (len(inputs) - 1)
    workload.bind([given, *constants], output, backend.allocate(workload.scratch_bytes))
    workload.execute()
    backend.read(output, result)
    return result
