"""GEMM and indirect convolution on bytes."""

import itertools

import numpy as np

from edgepool.ops.compiler.primitives import IntegerConvolution
from edgepool.ops.compiler.tensor import Array, type_name
from edgepool.ops.neon.jit.arguments import Finish
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.microkernels import fastest
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.gemm import LeftMatrix, by_group, grouped_call
from edgepool.ops.neon.workloads.layout import ceil_div, round_up
from edgepool.ops.neon.workloads.packing import Form, padded_vector

_OFFSETS = {("uint8", "int8"): -128, ("int8", "uint8"): 128}


def integer_finish(primitive: IntegerConvolution) -> Finish:
    zero = primitive.output_zero
    return Finish(primitive.low - zero, primitive.high - zero, zero, [], 0)


def integer_convolution(builder: WorkloadBuilder, primitive: IntegerConvolution) -> list[Call]:
    """The input's zero point goes into the bias, and padding holds that zero point."""
    (x, weights, bias, scale), y, groups = builder.op.inputs, builder.op.output, primitive.groups
    element, shift = type_name(x.dtype), primitive.weight_zero
    facts = builder.packed(weights, "range and sums", _range_and_sums).view(np.int64)
    method = fastest(instruction_set(), element, *(facts[:2] - shift))
    rows = LeftMatrix.of_image(x, y, primitive.window, groups, primitive.input_zero)
    depth = round_up(ceil_div(rows.span * weights.shape[3], 4), method.step_words)
    form = Form(rows.taps, depth, y.shape[3] // groups, method.name)
    packed = builder.packed(
        by_group(weights, groups), (form, shift), lambda w: _packed(form, w, shift)
    )
    zero = primitive.input_zero + _OFFSETS.get((element, method.reads_as), 0)
    sums = facts[2:] - shift * (weights.size // weights.shape[0])
    adjusted = (bias.array - zero * sums).astype(np.int32)
    biases = _bias_and_scale(adjusted, scale.array, [strip.padded for strip in form.strips], groups)
    panels = form.panels(integer_finish(primitive), element, type_name(y.dtype))
    return [grouped_call(builder, rows, form, panels, Bytes(packed), biases)]


def _range_and_sums(weights: Array) -> Array:
    return np.concatenate([[weights.min(), weights.max()], weights.sum((1, 2, 3), dtype=np.int64)])


def _packed(form: Form, weights: Array, zero: int) -> Array:
    method, groups = form.microkernel, len(weights)
    runs = weights.reshape(groups, form.taps, -1, form.columns)
    padded = np.zeros((groups, form.taps, 4 * form.depth, form.columns), method.packed)
    padded[:, :, : runs.shape[2]] = runs.astype(np.int16) - zero if zero else runs
    steps = padded.reshape(groups, -1, 4 * method.step_words, form.columns)
    return form.pack(steps[:, :, np.array(method.interleave)].swapaxes(-1, -2))


def _bias_and_scale(bias: Array, scale: Array, widths: list[int], groups: int) -> Array:
    """For each run of columns its int32 bias and then its float32 scale."""
    both = [padded_vector(x, groups).view(np.int32) for x in (bias, scale)]
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return np.concatenate([x[:, start:stop] for start, stop in edges for x in both], axis=1)
