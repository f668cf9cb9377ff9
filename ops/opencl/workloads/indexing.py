"""Primitives that read or write at listed places."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT32
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    Defines,
    DevicePointer,
    Divisor,
    Hardware,
    Launch,
    Variant,
    bits_of,
    dense_constant,
    input_of,
    output_of,
)
from edgepool.ops.opencl.workloads.elementwise import StridedOperand, mapping


def indexed_length(op: p.Op) -> int | None:
    """The length of the axis that an op's indices might miss, if they can."""
    can_miss = isinstance(op.primitive, p.Gather | p.Scatter) and op.inputs[1].dtype.itemsize > 1
    return op.inputs[0].shape[-2] if can_miss else None


def gather(primitive: p.Gather, op: p.Op, hardware: Hardware) -> list[Variant]:
    _, outer, count, inner = op.output.shape
    x, bits = op.inputs[0], bits_of(op.output.dtype)
    width = 1 if any(n % 4 for n in (inner, x.offset, x.strides[0])) else 4
    items = op.output.size // width
    arguments: Arguments = {
        **_indices(op),
        "x": input_of(op, 0, bits),
        "y": output_of(op, bits),
        "items": items,
        "vectors": Divisor(inner // width),
        "count": Divisor(count),
        "outer": Divisor(outer),
        "inner": inner,
        "x_stride": x.strides[0],
    }
    defines: Defines = {"WIDTH": width, "BITS": expressions.stored_type(bits)}
    launch = Launch(("index.cl", "gather.cl"), arguments, items, hardware.group, defines)
    return [Variant("gather", (launch,))]


def scatter(primitive: p.Scatter, op: p.Op, hardware: Hardware) -> list[Variant]:
    x, indices, updates = op.inputs
    batch, _, inner = x.shape
    dtype, updated, combine = bits_of(x.dtype), "update", ""
    if primitive.function != "Replace":
        dtype = x.dtype
        old, update = expressions.loaded("old", dtype), expressions.loaded("update", dtype)
        updated = expressions.stored(f"combine({old}, {update}, 0, 0)", dtype)
        combine = expressions.function("combine", primitive.function, [dtype, dtype], dtype)
    bits = bits_of(dtype)
    source, target = input_of(op, 0, bits), output_of(op, bits)
    copy = mapping(
        (),
        x.shape,
        [StridedOperand(source, x.strides)],
        StridedOperand(target, op.output.strides),
        hardware,
    )
    arguments: Arguments = {
        **_indices(op),
        "updates": input_of(op, 2, dtype),
        "y": output_of(op, dtype),
        "items": batch * inner,
        "inner": Divisor(inner),
        "count": indices.shape[1],
        "updates_stride": updates.strides[0],
    }
    files, defines = ("index.cl", "scatter.cl"), {"UPDATED(old, update)": updated}
    launch = Launch(files, arguments, batch * inner, hardware.group, defines, combine)
    return [Variant("scatter", (copy, launch))]


def resample(primitive: p.Resample, op: p.Op, hardware: Hardware) -> list[Variant]:
    x, places, weights = op.inputs
    _, count, inner = op.output.shape
    arguments: Arguments = {
        "x": input_of(op, 0),
        "places": dense_constant(places),
        "weights": dense_constant(weights),
        "y": output_of(op),
        "items": op.output.size,
        "inner": Divisor(inner),
        "count": Divisor(count),
        "taps": places.shape[1],
        "length": x.shape[1],
    }
    dtype = op.output.dtype
    defines = {
        "RESULT": "total" if dtype == FLOAT32 else expressions.cast("rint(total)", FLOAT32, dtype)
    }
    launch = Launch(("resample.cl",), arguments, op.output.size, hardware.group, defines)
    return [Variant("resample", (launch,))]


def _indices(op: p.Op) -> Arguments:
    return {
        "indices": input_of(op, 1),
        "indices_stride": op.inputs[1].strides[0],
        "length": op.inputs[0].shape[-2],
        "fault": DevicePointer("fault", np.dtype(np.int32), is_written=True),
    }
