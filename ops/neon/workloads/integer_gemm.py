"""GEMM and indirect convolution on bytes."""

from edgepool.ops.compiler.primitives import IntegerConvolution, Op
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.neon.jit.arguments import Panels
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.gemm import LeftMatrix, by_group, grouped_call
from edgepool.ops.neon.workloads.integer_packing import IntegerWeights
from edgepool.ops.neon.workloads.packing import Form


def integer_panels(
    builder: WorkloadBuilder, op: Op, taps: int = 1, groups: int = 1
) -> tuple[Form, Panels, Bytes, Array]:
    """The right factor: its form, panels, packed weights, and biases with scales."""
    weights = IntegerWeights(builder, op)
    form, packed = weights.for_gemm(by_group(op.inputs[1], groups), taps)
    widths = [strip.padded for strip in form.strips]
    biases = weights.bias_and_scale(form.microkernel, widths, groups)
    return form, form.panels(weights.finish, weights.element, weights.result), Bytes(packed), biases


def integer_convolution(builder: WorkloadBuilder, primitive: IntegerConvolution) -> list[Call]:
    op, groups = builder.op, primitive.groups
    rows = LeftMatrix.of_image(
        op.inputs[0], op.output, primitive.window, groups, primitive.input_zero
    )
    return [grouped_call(builder, rows, *integer_panels(builder, op, rows.taps, groups))]
