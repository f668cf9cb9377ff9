"""Convolution by Winograd's method: its transformed weights, and its calls."""

import itertools
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.primitives import Convolution, IntegerConvolution, Window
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
from edgepool.ops.neon.workloads.builder import WorkloadBuilder, residual_index
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.integer_packing import IntegerWeights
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

_LARGEST_EXACT_SUM = 2**25 - 1
"""The output transform holds 64 times an integer sum in int32."""


class _Transformed(NamedTuple):
    """The transformed weights, and all else in which floats and bytes differ."""

    planes: Array
    bias: Array
    ending: Finish
    result: str
    padding_byte: int = 0


def winograd(builder: WorkloadBuilder, primitive: Convolution, tiles: Tiles) -> list[Call]:
    (_, weights, bias), dtype = builder.op.inputs[:3], builder.op.output.dtype
    key = tiles.form, tiles.method
    planes = builder.packed(weights, key, lambda w: _transformed(builder, tiles, w))
    biases, ending = np.ascontiguousarray(bias.array, dtype), finish(primitive.activations, dtype)
    return _calls(
        builder, primitive.window, tiles, _Transformed(planes, biases, ending, type_name(dtype))
    )


def integer_winograd(
    builder: WorkloadBuilder, primitive: IntegerConvolution, tiles: Tiles
) -> list[Call]:
    """Gives no calls if the weights are so large that a sum might not be exact."""
    weights, form, zero = IntegerWeights(builder, builder.op), tiles.form, primitive.weight_zero
    if weights.largest_sum > _LARGEST_EXACT_SUM:
        return []

    def transformed(values: Array) -> Array:
        centred = np.zeros((form.columns, 9, 2 * form.depth), np.float32)  # It holds them exactly.
        centred[..., : values.shape[3]] = values.reshape(form.columns, 9, -1) - np.float32(zero)
        planes = (_weight_transform(tiles.method) @ centred).astype(np.int16)
        return form.pack(planes.reshape(*planes.shape[:2], -1, 2).transpose(1, 2, 0, 3))

    filters = _Transformed(
        builder.packed(builder.op.inputs[1], (form, zero), transformed),
        weights.bias_and_scale(form.microkernel, [form.lanes] * ceil_div(form.columns, form.lanes)),
        weights.finish,
        weights.result,
        primitive.input_zero,
    )
    return _calls(builder, primitive.window, tiles, filters)


def _weight_transform(method: Method) -> Array:
    """The share of each tap in each plane."""
    one_axis = method.weights
    terms = [np.kron(one_axis[y], one_axis[x]) for products in method.sums for x, y in products]
    return np.array(terms, np.float32)


def _transformed(builder: WorkloadBuilder, tiles: Tiles, weights: Array) -> Array:
    outputs, side, _, inputs = weights.shape
    taps = weights.transpose(1, 2, 3, 0).reshape(side**2, inputs, outputs)
    by_tap, element = tiles.form.pack(taps, "float32"), tiles.form.microkernel.packed
    matrix = _weight_transform(tiles.method)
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


def _strides(planes: int, tiles: int, pitch: int) -> tuple[int, int]:
    """The strides of planes and of tiles. The outer is an odd number of cache lines.

    x86 transforms fastest with each tile's planes together. A board's cache misses more that way.
    """
    if instruction_set().is_arm:
        return round_up(tiles * pitch, 32) + 16, pitch
    return pitch, round_up(planes * pitch, 32) + 16


def _calls(
    builder: WorkloadBuilder, window: Window, tiles: Tiles, filters: _Transformed
) -> list[Call]:
    x, y, form, variant = builder.op.inputs[0], builder.op.output, tiles.form, tiles.method
    # With too few blocks of tiles for the threads, each stage is a call that they all share.
    apart = builder.threads > 1 and tiles.total < 3 * builder.threads * tiles.per_part
    held = tiles.total if apart else tiles.per_part

    def transform(
        image: Bytes, shape: Geometry, itemsize: int, planes: int, words: int
    ) -> Transform:
        pitch = round_up(ceil_div(words * form.word, 4), instruction_set().lanes)
        return Transform(
            shape,
            Floats.of(image),
            Floats(padding(4 * shape.channels, filters.padding_byte)),
            *_strides(planes, held, pitch),
            Floats(filters.bias),
            builder.target(residual_index(builder.op)),
            filters.ending._replace(itemsize=itemsize),
        )

    before, after = geometry(x.shape, y.shape, window), geometry(y.shape, y.shape, Window((1, 1)))
    source = transform(builder.input(0), before, x.dtype.itemsize, tiles.planes, form.depth)
    target = transform(builder.output(), after, y.dtype.itemsize, tiles.sums, form.columns)
    plane_bytes = sum(
        4 * max(planes * own.plane_stride, held * own.tile_stride)
        for planes, own in ((tiles.planes, source), (tiles.sums, target))
    )
    small = aligned(max(16 * tiles.planes + 4 * form.padded_columns, 32 * (held + TABLE_PADDING)))
    record = arguments.Winograd(
        kernel("winograd.into", *variant, type_name(x.dtype)),
        source,
        [form._replace(taps=n).panels(finish(())) for n in (1, 2, 4)[: 2 * variant.stride - 1]],
        longs(_firsts(variant)),
        Bytes(filters.planes),
        form.nbytes,
        tiles.sums,
        kernel("winograd.out_of", *variant, filters.result),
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
