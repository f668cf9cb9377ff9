"""Primitives in which each result depends on the one before, so a work-item takes a whole line."""

import numpy as np

from edgepool.ops import primitives as p
from edgepool.ops.opencl import render
from edgepool.ops.opencl.kernels.lines import COMBINING
from edgepool.ops.opencl.launch import (
    Arguments,
    Divisor,
    Hardware,
    Launch,
    Pointer,
    Variant,
    input_of,
    output_of,
)

_GROUP = 32


def accumulate(primitive: p.Accumulate, step: p.Step, hardware: Hardware) -> list[Variant]:
    outer, length, inner = step.output.shape
    dtype = step.output.dtype
    arguments: Arguments = {"x": input_of(step, 0), "length": length, "inner": Divisor(inner)}
    combine = render.function("combine", COMBINING[primitive.function], [dtype, dtype], dtype)
    return [Variant("lines", (_launch("accumulate.cl", step, outer * inner, arguments, combine),))]


def top_k(primitive: p.TopK, step: p.Step, hardware: Hardware) -> list[Variant]:
    lines, length = step.inputs[0].shape
    arguments: Arguments = {
        "x": input_of(step, 0),
        "length": length,
        "k": step.output.shape[1],
        "largest": int(primitive.largest),
    }
    return [Variant("lines", (_launch("top_k.cl", step, lines, arguments),))]


def suppress(primitive: p.Suppress, step: p.Step, hardware: Hardware) -> list[Variant]:
    boxes, scores = step.inputs
    images, classes, count = scores.shape
    arguments: Arguments = {
        "boxes": input_of(step, 0),
        "scores": input_of(step, 1),
        "candidates": Pointer("scratch", np.dtype(np.int32), is_written=True),
        "boxes_stride": boxes.strides[0],
        "scores_stride": scores.strides[0],
        "classes": Divisor(classes),
        "count": count,
        "limit": step.output.shape[2],
        "overlap": float(primitive.overlap),
        "threshold": float(primitive.threshold),
    }
    launch = _launch("suppress.cl", step, images * classes, arguments)
    return [Variant("lines", (launch,), 4 * scores.size)]


def _launch(file: str, step: p.Step, lines: int, own: Arguments, generated: str = "") -> Launch:
    arguments: Arguments = {**own, "y": output_of(step), "items": lines}
    defines = {"NUMBER": render.stored_type(step.inputs[0].dtype)}
    return Launch((file,), arguments, lines, _GROUP, defines, generated)
