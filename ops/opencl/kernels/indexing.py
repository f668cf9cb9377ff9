"""Primitives that read or write at listed places."""

import numpy as np

from edgepool.ops import primitives as p
from edgepool.ops.opencl import render
from edgepool.ops.opencl.kernels.elementwise import View, mapping
from edgepool.ops.opencl.launch import (
    Arguments,
    Defines,
    Divisor,
    Hardware,
    Launch,
    Pointer,
    Variant,
    bits_of,
    dense_constant,
    input_of,
    output_of,
)
from edgepool.ops.tensor import FLOAT32


def indexed_length(step: p.Step) -> int | None:
    """The length of the axis that a step's indices might miss, if they can."""
    can_miss = (
        isinstance(step.primitive, p.Gather | p.Scatter) and step.inputs[1].dtype.itemsize > 1
    )
    return step.inputs[0].shape[-2] if can_miss else None


def gather(primitive: p.Gather, step: p.Step, hardware: Hardware) -> list[Variant]:
    _, outer, count, inner = step.output.shape
    x, bits = step.inputs[0], bits_of(step.output.dtype)
    width = 1 if any(n % 4 for n in (inner, x.offset, x.strides[0])) else 4
    items = step.output.size // width
    arguments: Arguments = {
        **_indices(step),
        "x": input_of(step, 0, bits),
        "y": output_of(step, bits),
        "items": items,
        "vectors": Divisor(inner // width),
        "count": Divisor(count),
        "outer": Divisor(outer),
        "inner": inner,
        "x_stride": x.strides[0],
    }
    defines: Defines = {"WIDTH": width, "BITS": render.stored_type(bits)}
    launch = Launch(("index.cl", "gather.cl"), arguments, items, hardware.group, defines)
    return [Variant("gather", (launch,))]


def scatter(primitive: p.Scatter, step: p.Step, hardware: Hardware) -> list[Variant]:
    x, indices, updates = step.inputs
    batch, _, inner = x.shape
    dtype, updated, combine = bits_of(x.dtype), "update", ""
    if primitive.function != "Replace":
        dtype = x.dtype
        old, update = render.loaded("old", dtype), render.loaded("update", dtype)
        updated = render.stored(f"combine({old}, {update}, 0, 0)", dtype)
        combine = render.function("combine", primitive.function, [dtype, dtype], dtype)
    bits = bits_of(dtype)
    source, target = input_of(step, 0, bits), output_of(step, bits)
    copy = mapping(
        (), x.shape, [View(source, x.strides)], View(target, step.output.strides), hardware
    )
    arguments: Arguments = {
        **_indices(step),
        "updates": input_of(step, 2, dtype),
        "y": output_of(step, dtype),
        "items": batch * inner,
        "inner": Divisor(inner),
        "count": indices.shape[1],
        "updates_stride": updates.strides[0],
    }
    files, defines = ("index.cl", "scatter.cl"), {"UPDATED(old, update)": updated}
    launch = Launch(files, arguments, batch * inner, hardware.group, defines, combine)
    return [Variant("scatter", (copy, launch))]


def resample(primitive: p.Resample, step: p.Step, hardware: Hardware) -> list[Variant]:
    x, places, weights = step.inputs
    _, count, inner = step.output.shape
    arguments: Arguments = {
        "x": input_of(step, 0),
        "places": dense_constant(places),
        "weights": dense_constant(weights),
        "y": output_of(step),
        "items": step.output.size,
        "inner": Divisor(inner),
        "count": Divisor(count),
        "taps": places.shape[1],
        "length": x.shape[1],
    }
    dtype = step.output.dtype
    defines = {
        "RESULT": "total" if dtype == FLOAT32 else render.cast("rint(total)", FLOAT32, dtype)
    }
    launch = Launch(("resample.cl",), arguments, step.output.size, hardware.group, defines)
    return [Variant("resample", (launch,))]


def _indices(step: p.Step) -> Arguments:
    return {
        "indices": input_of(step, 1),
        "indices_stride": step.inputs[1].strides[0],
        "length": step.inputs[0].shape[-2],
        "fault": Pointer("fault", np.dtype(np.int32), is_written=True),
    }
