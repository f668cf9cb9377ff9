"""Convolutions, of floats or quantised: depthwise, as an implicit GEMM, or by Winograd."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT32, Array, Tensor
from edgepool.ops.opencl.codegen.launch import Constant, DevicePointer, Hardware, Variant, input_of
from edgepool.ops.opencl.workloads import winograd
from edgepool.ops.opencl.workloads.elementwise import StridedOperand, mapping
from edgepool.ops.opencl.workloads.epilogue import Epilogue
from edgepool.ops.opencl.workloads.gemm import Gemm, packing, panels, panels_in_fours, panels_size
from edgepool.ops.opencl.workloads.strides import Walk
from edgepool.ops.opencl.workloads.windows import WindowGeometry, sliding

AnyConvolution = p.Convolution | p.IntegerConvolution


def convolution(primitive: AnyConvolution, op: p.Op, hardware: Hardware) -> list[Variant]:
    x, weights = op.inputs[:2]
    if not weights.is_constant:
        return _with_given_weights(primitive, op, hardware)
    if x.shape[3] == op.output.shape[3] == primitive.groups > 1:
        taps = _constant_weights(primitive, op, depthwise=True)
        found = sliding(primitive.window, op, "depthwise.cl", hardware, {"weights": taps})
        epilogue = Epilogue.of(op)
        return [Variant(v.name, (epilogue.around(v.launches[0]),)) for v in found]
    gemm = _as_gemm(primitive, op, _constant_weights(primitive, op, depthwise=False))
    if isinstance(primitive, p.IntegerConvolution) and primitive.weight_zero == 0:
        gemm = replace(gemm, in_fours=_in_fours(weights, primitive.groups))
    direct = gemm.variants(hardware)
    if hardware.is_frugal or not winograd.applies(op):  # Winograd makes the weights 4x as large.
        return direct
    transformed = winograd.variants(op, gemm, hardware)
    if winograd.pays(op):
        return [*transformed[:3], *direct[:2], *transformed[3:], *direct[2:]]
    return [*direct[:3], *transformed[:2], *direct[3:], *transformed[2:]]


def _constant_weights(primitive: AnyConvolution, op: p.Op, depthwise: bool) -> DevicePointer:
    zero = primitive.weight_zero if isinstance(primitive, p.IntegerConvolution) else 0
    dtype = op.output.dtype if isinstance(primitive, p.Convolution) else np.dtype(np.int16)
    groups, form = primitive.groups, ("convolution", primitive.groups, zero, depthwise, dtype)

    def pack(values: Array) -> Array:
        centred = np.subtract(values, zero, dtype=dtype, order="C", casting="unsafe")
        if depthwise:
            return np.ascontiguousarray(centred.reshape(groups, -1).T)
        return panels(centred.reshape(groups, len(values) // groups, -1).swapaxes(1, 2))

    return DevicePointer(Constant(op.inputs[1], form, pack), dtype)


def _in_fours(weights: Tensor, groups: int) -> tuple[DevicePointer, DevicePointer]:
    """Symmetric int8 weights as dot products read them, and each column's total of them."""

    def matrices(values: Array) -> Array:
        return values.reshape(groups, len(values) // groups, -1).swapaxes(1, 2)

    fours = Constant(weights, ("in fours", groups), lambda x: panels_in_fours(matrices(x)))
    totals = Constant(weights, "totals", lambda x: matrices(x).sum(axis=1, dtype=np.int32))
    return DevicePointer(fours, np.dtype(np.int8)), DevicePointer(totals, np.dtype(np.int32))


def _as_gemm(primitive: AnyConvolution, op: p.Op, weights: DevicePointer) -> Gemm:
    """Each group is one GEMM of the batch."""
    x, kernel = op.inputs[:2]
    outputs, channels = kernel.shape[0], kernel.shape[3]
    columns = outputs // primitive.groups
    size = panels_size(math.prod(kernel.shape[1:]), columns)
    strides = {"x": [channels], "weights": [size], "bias": [columns], "y": [columns]}
    is_pointwise = primitive.window == p.Window((1, 1))
    return Gemm(
        batch=Walk.over([primitive.groups], strides),
        rows=op.output.size // outputs,
        columns=columns,
        channels=channels,
        x=input_of(op, 0),
        pixel_stride=x.shape[3],
        weights=weights,
        y_stride=outputs,
        epilogue=Epilogue.of(op),
        image=None if is_pointwise else WindowGeometry.of(primitive.window, op),
        zero=primitive.input_zero if isinstance(primitive, p.IntegerConvolution) else 0,
    )


def _with_given_weights(primitive: AnyConvolution, op: p.Op, hardware: Hardware) -> list[Variant]:
    """Weights that come at run time are made dense, and then packed, on every run."""
    weights = op.inputs[1]
    groups, depth = primitive.groups, math.prod(weights.shape[1:])
    columns = weights.shape[0] // groups
    dense = Tensor.new(FLOAT32, weights.shape)
    copied = DevicePointer("scratch", FLOAT32, groups * panels_size(depth, columns))
    target = StridedOperand(replace(copied, is_written=True), dense.strides)
    copy = mapping(
        (), weights.shape, [StridedOperand(input_of(op, 1), weights.strides)], target, hardware
    )
    pack = packing(dense.viewed((groups, columns, depth)).moved(1, 2), copied, hardware)
    found = _as_gemm(primitive, op, DevicePointer("scratch", FLOAT32)).variants(hardware)
    scratch_bytes = 4 * (copied.offset + dense.size)
    return [Variant(v.name, (copy, pack, *v.launches), scratch_bytes) for v in found]
