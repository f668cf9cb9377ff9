"""Primitives in which each result depends on the one before, so a work-item takes a whole line."""

from dataclasses import replace

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.opencl.codegen import expressions
from edgepool.ops.opencl.codegen.launch import (
    Arguments,
    DevicePointer,
    Divisor,
    Hardware,
    Launch,
    Variant,
    input_of,
    output_of,
)
from edgepool.ops.opencl.workloads.reductions import COMBINING

_GROUP = 32


def accumulate(primitive: p.Accumulate, op: p.Op, hardware: Hardware) -> list[Variant]:
    outer, length, inner = op.output.shape
    dtype = op.output.dtype
    arguments: Arguments = {"x": input_of(op, 0), "length": length, "inner": Divisor(inner)}
    combine = expressions.function("combine", COMBINING[primitive.function], [dtype, dtype], dtype)
    return [Variant("lines", (_launch("accumulate.cl", op, outer * inner, arguments, combine),))]


def top_k(primitive: p.TopK, op: p.Op, hardware: Hardware) -> list[Variant]:
    lines, length = op.inputs[0].shape
    arguments: Arguments = {
        "x": input_of(op, 0),
        "length": length,
        "k": op.output.shape[1],
        "largest": int(primitive.largest),
    }
    return [Variant("lines", (_launch("top_k.cl", op, lines, arguments),))]


def suppress(primitive: p.Suppress, op: p.Op, hardware: Hardware) -> list[Variant]:
    boxes, scores = op.inputs
    images, classes, count = scores.shape
    arguments: Arguments = {
        "boxes": input_of(op, 0),
        "scores": input_of(op, 1),
        "candidates": DevicePointer("scratch", np.dtype(np.int32), is_written=True),
        "boxes_stride": boxes.strides[0],
        "scores_stride": scores.strides[0],
        "classes": Divisor(classes),
        "count": count,
        "limit": op.output.shape[2],
        "overlap": float(primitive.overlap),
        "threshold": float(primitive.threshold),
    }
    launch = replace(_launch("suppress.cl", op, images * classes, arguments), is_steady=False)
    return [Variant("lines", (launch,), 4 * scores.size)]


def _launch(file: str, op: p.Op, lines: int, own: Arguments, generated: str = "") -> Launch:
    arguments: Arguments = {**own, "y": output_of(op), "items": lines}
    defines = {"NUMBER": expressions.stored_type(op.inputs[0].dtype)}
    return Launch((file,), arguments, lines, _GROUP, defines, generated)
