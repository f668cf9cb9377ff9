"""Winograd's F(4x4, 3x3), which needs 36 multiplications where a convolution needs 144.

One kernel transforms each patch of the input, 36 GEMMs follow, and a third kernel
transforms their results back.
"""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT32, MAX_ELEMENTS, Array, Tensor
from edgepool.ops.compiler.winograd import Method
from edgepool.ops.multiples import ceil_div, round_up
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    Constant,
    DevicePointer,
    Divisor,
    Hardware,
    Launch,
    Variant,
    dense_constant,
)
from edgepool.ops.opencl.workloads.epilogue import Epilogue
from edgepool.ops.opencl.workloads.gemm import Gemm, panels, panels_size
from edgepool.ops.opencl.workloads.strides import Walk
from edgepool.ops.opencl.workloads.tilings import PANEL

_MATRICES = Method(outputs=4, taps=3, stride=1).matrices
_TERMS = 36


def applies(op: p.Op) -> bool:
    channels = op.inputs[0].shape[3], op.output.shape[3]
    fits = _TERMS * _patches(op) * sum(channels) <= MAX_ELEMENTS
    return _is_plain(op) and op.output.dtype == FLOAT32 and fits and min(channels) >= 16


def pays(op: p.Op) -> bool:
    """Whether the multiplications saved should outweigh the transforms and the larger weights."""
    return pays_for_many_rows(op) and _patches(op) >= 16


def pays_for_many_rows(op: p.Op) -> bool:
    pixels = math.prod(op.output.shape[:3])
    channels = min(op.inputs[0].shape[3], op.output.shape[3])
    return _is_plain(op) and channels >= 64 and pixels >= 8 * _patches(op)


def _is_plain(op: p.Op) -> bool:
    primitive = op.primitive
    if not isinstance(primitive, p.Convolution) or primitive.groups > 1:
        return False
    window = primitive.window
    return (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))


def variants(op: p.Op, direct: Gemm, hardware: Hardware) -> list[Variant]:
    patches, channels, columns = _patches(op), direct.channels, direct.columns
    inputs = DevicePointer("scratch", FLOAT32)
    outputs = DevicePointer("scratch", FLOAT32, round_up(_TERMS * patches * channels, 64))
    strides = {
        "x": [patches * channels],
        "weights": [panels_size(channels, columns)],
        "bias": [0],
        "y": [patches * columns],
    }
    no_bias = dense_constant(Tensor.of(np.zeros(columns, FLOAT32)))
    gemms = Gemm(
        batch=Walk.over([_TERMS], strides),
        rows=patches,
        columns=columns,
        channels=channels,
        x=inputs,
        pixel_stride=channels,
        weights=DevicePointer(Constant(op.inputs[1], "winograd", _transformed), FLOAT32),
        y_stride=columns,
        epilogue=Epilogue.activating((), replace(outputs, is_written=True), no_bias),
    )
    there = _transform("input", op, direct, replace(inputs, is_written=True), hardware)
    back = direct.epilogue.around(_transform("output", op, direct, outputs, hardware))
    scratch_bytes = 4 * (outputs.offset + _TERMS * patches * columns)
    return [
        Variant(f"winograd, {variant.name}", (there, *variant.launches, back), scratch_bytes)
        for variant in gemms.variants(hardware)
    ]


def _patches(op: p.Op) -> int:
    images, height, width, _ = op.output.shape
    return images * ceil_div(height, 4) * ceil_div(width, 4)


def _transformed(weights: Array) -> Array:
    outputs, _, _, channels = weights.shape
    by_tap = weights.transpose(1, 2, 3, 0).reshape(9, -1)
    with np.errstate(all="ignore"):
        terms = np.kron(_MATRICES.weights, _MATRICES.weights).astype(FLOAT32) @ by_tap
    return panels(terms.reshape(_TERMS, channels, outputs))


def _transform(
    side: str, op: p.Op, direct: Gemm, terms: DevicePointer, hardware: Hardware
) -> Launch:
    assert direct.image is not None
    matrix, count = (
        (_MATRICES.into, direct.channels) if side == "input" else (_MATRICES.out, direct.columns)
    )
    # A GPU has registers for 36 numbers to an item, but not for 36 vectors.
    width = hardware.lanes if hardware.is_cpu and count % hardware.lanes == 0 else 1
    items = _patches(op) * count // width
    arguments: Arguments = {
        **direct.image.arguments,
        "x": direct.x,
        "weights": direct.weights,
        "terms": terms,
        "items": items,
        "channels": direct.channels,
        "vectors": Divisor(count // width),
        "patches_down": Divisor(ceil_div(op.output.shape[1], 4)),
        "patches_across": Divisor(ceil_div(op.output.shape[2], 4)),
        "panel_size": panels_size(direct.depth, 1),
    }
    return Launch(
        ("winograd.cl", f"winograd_{side}.cl"),
        arguments,
        items,
        min(hardware.group, 128),
        {"WIDTH": width, "WHOLE_VECTORS": 1, "PANEL": PANEL},
        _rendered(matrix),
    )


def _rendered(matrix: Array) -> str:
    """Defines `transform`, the matrix times six vectors that are `stride` apart, in place."""
    lines = [
        "INLINE void transform(VECTOR(float) *x, int stride) {",
        *(f"    const VECTOR(float) x{i} = x[{i} * stride];" for i in range(6)),
    ]
    for index, row in enumerate(matrix.tolist()):
        total = " + ".join(f"{factor!r}f * x{i}" for i, factor in enumerate(row) if factor)
        lines.append(f"    x[{index} * stride] = {total};")
    return "\n".join([*lines, "}\n"])
