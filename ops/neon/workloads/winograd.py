"""Convolution by Winograd's method: its transformed weights, and its calls."""

import itertools

import numpy as np

from edgepool.ops.compiler.primitives import Convolution, Window
from edgepool.ops.compiler.tensor import Array, Shape, memoised, type_name
from edgepool.ops.compiler.winograd import Method
from edgepool.ops.neon.jit import arguments
from edgepool.ops.neon.jit.arguments import (
    INTO,
    MULTIPLY,
    OUT_OF,
    Finish,
    Geometry,
    Mixing,
    Transform,
)
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Floats
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.microkernels import TABLE_PADDING
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.layout import (
    aligned,
    ceil_div,
    geometry,
    longs,
    padding,
    round_up,
)
from edgepool.ops.neon.workloads.winograd_tiles import Tiles
from edgepool.ops.runtime.host import aligned_bytes


def _transformed(builder: WorkloadBuilder, tiles: Tiles, weights: Array) -> Array:
    outputs, side, _, inputs = weights.shape
    taps = weights.transpose(1, 2, 3, 0).reshape(side**2, inputs, outputs)
    by_tap, element = tiles.form.pack(taps, "float32"), tiles.form.microkernel.packed
    one_axis, sums = tiles.method.weights, tiles.method.sums
    terms = [np.outer(one_axis[y], one_axis[x]) for products in sums for x, y in products]
    matrix = np.array(terms, np.float32)
    planes = aligned_bytes(tiles.planes * tiles.form.nbytes)
    mixing = Mixing(Floats(matrix), len(by_tap), Floats(by_tap), Floats(planes), by_tap.shape[1])
    builder.run_now(Call(kernel("winograd.mix", element), mixing, tiles.planes))
    by_plane, size = planes.reshape(tiles.planes, -1), tiles.form.column_bytes
    for first, last in itertools.pairwise(_firsts(tiles.method)):
        if last > first + 1:  # The planes of a sum are the taps of one GEMM, so each panel has all.
            taps = by_plane[first:last]
            panels = [taps[:, s.column * size :][:, : s.padded * size] for s in tiles.form.strips]
            taps.reshape(-1)[:] = np.concatenate(panels, axis=None)
    return planes


@memoised
def _firsts(method: Method) -> Shape:
    return tuple(itertools.accumulate(map(len, method.sums), initial=0))


def _transform(
    builder: WorkloadBuilder, image: Bytes, shape: Geometry, held: int, ending: Finish
) -> Transform:
    dtype = builder.op.output.dtype
    pitch = round_up(ceil_div(shape.channels * dtype.itemsize, 4), instruction_set().lanes)
    plane = round_up(held * pitch, 32) + 16  # An odd number of cache lines avoids set conflicts.
    zeros, bias = (
        padding(4 * shape.channels),
        np.ascontiguousarray(builder.op.inputs[2].array, dtype),
    )
    pointers = Floats.of(image), Floats(zeros)
    return Transform(shape, *pointers, plane, pitch, Floats(bias), builder.target(3), ending)


def winograd(builder: WorkloadBuilder, primitive: Convolution, tiles: Tiles) -> list[Call]:
    (x, weights), y = builder.op.inputs[:2], builder.op.output
    form, variant, window = tiles.form, tiles.method, primitive.window
    # With too few blocks of tiles for the threads, each stage is a call that they all share.
    apart = builder.threads > 1 and tiles.total < 3 * builder.threads * tiles.per_part
    held, ending = tiles.total if apart else tiles.per_part, finish(primitive.activations, y.dtype)
    before, after = geometry(x.shape, y.shape, window), geometry(y.shape, y.shape, Window((1, 1)))
    source = _transform(builder, builder.input(0), before, held, ending)
    target = _transform(builder, builder.output(), after, held, ending)
    plane_bytes = 4 * (tiles.planes * source.plane_stride + tiles.sums * target.plane_stride)
    small = aligned(max(16 * tiles.planes + 4 * form.padded_columns, 32 * (held + TABLE_PADDING)))
    record = arguments.Winograd(
        kernel("winograd.into", *variant, type_name(y.dtype)),
        source,
        [form._replace(taps=n).panels(finish(())) for n in (1, 2, 4)[: 2 * variant.stride - 1]],
        longs(_firsts(variant)),
        Bytes(builder.packed(weights, (form, variant), lambda w: _transformed(builder, tiles, w))),
        form.nbytes,
        tiles.sums,
        kernel("winograd.out_of", *variant, type_name(y.dtype)),
        target,
        tiles.total,
        builder.per_part(tiles.total, tiles.planes * form.depth) if apart else held,
        INTO | MULTIPLY | OUT_OF,
        Floats.of(builder.shared(plane_bytes if apart else 0)),
        small,
    )
    code, parts = kernel("winograd.convolve"), ceil_div(tiles.total, record.tiles_per_part)
    if not apart:
        return [Call(code, record, parts, small + plane_bytes)]
    stages = (INTO, parts), (MULTIPLY, tiles.sums), (OUT_OF, parts)
    return [Call(code, record._replace(stages=stage), count, small) for stage, count in stages]
