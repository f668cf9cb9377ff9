"""Primitives that pick, place or rank elements."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.evaluation import index_error
from edgepool.ops.compiler.tensor import type_name
from edgepool.ops.neon.jit.arguments import Picking, Ranking, Resampling
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Floats, Ints
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import byte_strides, ceil_div


def _picking(
    builder: WorkloadBuilder, outer: int, picks_per_part: int, lines_per_part: int
) -> Picking:
    table, indices, last = *builder.op.inputs[:2], len(builder.op.inputs) - 1
    length, inner = table.shape[-2:]
    return Picking(
        builder.input(0),
        byte_strides(table)[0],
        builder.input(1),
        byte_strides(indices)[0],
        builder.input(last),
        byte_strides(builder.op.inputs[last])[0],
        builder.output(),
        outer,
        length,
        inner,
        indices.shape[1],
        picks_per_part,
        table.shape[0] * outer,
        lines_per_part,
        builder.fault(index_error(length)),
    )


def gather(builder: WorkloadBuilder, primitive: p.Gather) -> list[Call]:
    y, indices = builder.op.output, builder.op.inputs[1]
    batch, outer, picks, inner = y.shape
    across = min(builder.per_part(batch * outer * picks, inner), picks)
    down = builder.per_part(batch * outer, picks * inner)
    code = kernel("indexing.gather", y.dtype.itemsize, type_name(indices.dtype), int(inner == 1))
    parts = ceil_div(batch * outer, down) * ceil_div(picks, across)
    return [Call(code, _picking(builder, outer, across, down), parts)]


def scatter(builder: WorkloadBuilder, primitive: p.Scatter) -> list[Call]:
    y, indices = builder.op.output, builder.op.inputs[1]
    element = (
        f"uint{8 * y.dtype.itemsize}" if primitive.function == "Replace" else type_name(y.dtype)
    )
    code = kernel("indexing.scatter", primitive.function, element, type_name(indices.dtype))
    return [Call(code, _picking(builder, 1, 0, 0), y.shape[0])]


def resample(builder: WorkloadBuilder, primitive: p.Resample) -> list[Call]:
    (x, places, weights), y = builder.op.inputs, builder.op.output
    outer, entries, inner = y.shape
    each = builder.per_part(outer * entries, inner)
    tables = Ints(np.ascontiguousarray(places.array)), Floats(np.ascontiguousarray(weights.array))
    sizes = places.shape[1], x.shape[1], entries, inner, outer * entries, each
    code = kernel("indexing.resample", type_name(y.dtype), int(inner == 1))
    arguments = Resampling(builder.input(0), builder.output(), *tables, *sizes)
    return [Call(code, arguments, ceil_div(outer * entries, each))]


def top_k(builder: WorkloadBuilder, primitive: p.TopK) -> list[Call]:
    x, (lines, k) = builder.op.inputs[0], builder.op.output.shape
    arguments = Ranking(
        builder.input(0), 0, Floats(), 0, Ints.of(builder.output()), 1, x.shape[1], k, 0, 0
    )
    code = kernel("ranking.top_k", type_name(x.dtype), int(primitive.largest))
    return [Call(code, arguments, lines, 4 * x.shape[1])]


def suppress(builder: WorkloadBuilder, primitive: p.Suppress) -> list[Call]:
    (boxes, scores), (batch, classes, limit) = builder.op.inputs, builder.op.output.shape
    arguments = Ranking(
        builder.input(1),
        byte_strides(scores)[0],
        Floats.of(builder.input(0)),
        boxes.strides[0],
        Ints.of(builder.output()),
        classes,
        scores.shape[2],
        limit,
        primitive.overlap,
        primitive.threshold,
    )
    return [Call(kernel("ranking.suppress"), arguments, batch * classes, 4 * scores.shape[2])]
