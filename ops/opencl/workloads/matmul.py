"""Products of matrices in any strides."""

import math

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import dense_strides
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    Constant,
    DevicePointer,
    Hardware,
    Launch,
    Variant,
    input_of,
)
from edgepool.ops.opencl.workloads.epilogue import Epilogue
from edgepool.ops.opencl.workloads.gemm import Gemm, packing, panels, panels_size
from edgepool.ops.opencl.workloads.strides import Walk

_MOST_PADDING = 4
"""How many times larger a batch of matrices may grow by the padding of packed panels."""


def matmul(primitive: p.MatMul, op: p.Op, hardware: Hardware) -> list[Variant]:
    a, b = op.inputs[:2]
    *batch, rows, columns = op.output.shape
    depth = a.shape[-1]
    for axis, stride in enumerate(b.strides[:-2]):  # What is broadcast is packed once.
        b = b if stride else b.sliced(axis, range(1))
    size = panels_size(depth, columns)
    if math.prod(b.shape[:-2]) > 1 and size > _MOST_PADDING * depth * columns:
        return [Variant("plain", (_plain(op, hardware),))]
    apart = zip(b.shape, dense_strides(b.shape[:-2]), strict=False)
    strides = {
        "x": a.strides[:-2],
        "weights": [size * stride if side > 1 else 0 for side, stride in apart],
        "bias": [0] * len(batch),
        "y": dense_strides(op.output.shape)[:-2],
    }
    dtype = op.output.dtype
    packed = Constant(b, ("panels", dtype), lambda x: panels(x.astype(dtype, copy=False)))
    weights = DevicePointer(packed if b.is_constant else "scratch", dtype)
    gemm = Gemm(
        batch=Walk.over(batch, strides),
        rows=rows,
        columns=columns,
        channels=depth,
        x=input_of(op, 0),
        pixel_stride=a.strides[-2],
        weights=weights,
        y_stride=columns,
        epilogue=Epilogue.of(op),
    )
    found = gemm.variants(hardware)
    if b.is_constant:
        return found
    pack = packing(b, input_of(op, 1), hardware)
    return [Variant(v.name, (pack, *v.launches), 4 * pack.items) for v in found]


def _plain(op: p.Op, hardware: Hardware) -> Launch:
    a, b = op.inputs[:2]
    strides = {
        "x": (*a.strides[:-1], 0),
        "weights": (*b.strides[:-2], 0, b.strides[-1]),
        "bias": (0,) * (a.rank - 1) + (1,),
    }
    walk = Walk.over(op.output.shape, strides).padded(4)
    arguments: Arguments = {
        **walk.arguments,
        "x": input_of(op, 0),
        "weights": input_of(op, 1),
        "items": op.output.size,
        "depth": a.shape[-1],
        "depth_stride": b.strides[-2],
    }
    files, defines = ("gemm_plain.cl",), {"WHOLE_VECTORS": 1}
    launch = Launch(files, arguments, op.output.size, hardware.group, defines, walk.source)
    return Epilogue.of(op).around(launch)
