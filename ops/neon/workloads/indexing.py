"""Primitives that pick, place or rank elements."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.neon.jit.arguments import Picking, Ranking, Resampling
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Floats, Ints
from edgepool.ops.neon.workloads.site import Site, byte_strides, ceil_div
from edgepool.ops.reference.kernels import index_error


def _picking(site: Site, outer: int, picks_per_part: int, lines_per_part: int) -> Picking:
    table, indices, last = *site.op.inputs[:2], len(site.op.inputs) - 1
    length, inner = table.shape[-2:]
    return Picking(
        site.input(0),
        byte_strides(table)[0],
        site.input(1),
        byte_strides(indices)[0],
        site.input(last),
        byte_strides(site.op.inputs[last])[0],
        site.output(),
        outer,
        length,
        inner,
        indices.shape[1],
        picks_per_part,
        table.shape[0] * outer,
        lines_per_part,
        site.fault(index_error(length)),
    )


def gather(site: Site, primitive: p.Gather) -> list[Call]:
    y, indices = site.op.output, site.op.inputs[1]
    batch, outer, picks, inner = y.shape
    across = min(site.per_part(batch * outer * picks, inner), picks)
    down = site.per_part(batch * outer, picks * inner)
    code = kernel("indexing.gather", y.dtype.itemsize, indices.dtype.name, int(inner == 1))
    parts = ceil_div(batch * outer, down) * ceil_div(picks, across)
    return [Call(code, _picking(site, outer, across, down), parts)]


def scatter(site: Site, primitive: p.Scatter) -> list[Call]:
    y, indices = site.op.output, site.op.inputs[1]
    element = f"uint{8 * y.dtype.itemsize}" if primitive.function == "Replace" else y.dtype.name
    code = kernel("indexing.scatter", primitive.function, element, indices.dtype.name)
    return [Call(code, _picking(site, 1, 0, 0), y.shape[0])]


def resample(site: Site, primitive: p.Resample) -> list[Call]:
    (x, places, weights), y = site.op.inputs, site.op.output
    outer, entries, inner = y.shape
    each = site.per_part(outer * entries, inner)
    tables = Ints(np.ascontiguousarray(places.array)), Floats(np.ascontiguousarray(weights.array))
    sizes = places.shape[1], x.shape[1], entries, inner, outer * entries, each
    code = kernel("indexing.resample", y.dtype.name, int(inner == 1))
    return [
        Call(
            code,
            Resampling(site.input(0), site.output(), *tables, *sizes),
            ceil_div(outer * entries, each),
        )
    ]


def top_k(site: Site, primitive: p.TopK) -> list[Call]:
    x, (lines, k) = site.op.inputs[0], site.op.output.shape
    arguments = Ranking(
        site.input(0), 0, Floats(), 0, Ints.of(site.output()), 1, x.shape[1], k, 0, 0
    )
    code = kernel("ranking.top_k", x.dtype.name.replace("bool", "uint8"), int(primitive.largest))
    return [Call(code, arguments, lines, 4 * x.shape[1])]


def suppress(site: Site, primitive: p.Suppress) -> list[Call]:
    (boxes, scores), (batch, classes, limit) = site.op.inputs, site.op.output.shape
    arguments = Ranking(
        site.input(1),
        byte_strides(scores)[0],
        Floats.of(site.input(0)),
        boxes.strides[0],
        Ints.of(site.output()),
        classes,
        scores.shape[2],
        limit,
        primitive.overlap,
        primitive.threshold,
    )
    return [Call(kernel("ranking.suppress"), arguments, batch * classes, 4 * scores.shape[2])]
