"""GEMM and indirect convolution."""

import math
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.primitives import Window
from edgepool.ops.compiler.tensor import FLOAT16, Array, Tensor, memoised
from edgepool.ops.neon.jit.arguments import Geometry, IndirectConvolution, Panels, TapSource
from edgepool.ops.neon.jit.calls import Call, Sizes
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes, Longs
from edgepool.ops.neon.microkernels import TABLE_PADDING
from edgepool.ops.neon.workloads.builder import WorkloadBuilder, residual_index
from edgepool.ops.neon.workloads.copying import copy_call
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.layout import (
    aligned,
    byte_strides,
    ceil_div,
    evened,
    geometry,
    offsets,
    padding,
)
from edgepool.ops.neon.workloads.packing import ROW_MULTIPLE, Form, padded_vector
from edgepool.ops.runtime.cores import cache_bytes

_MOST_ROWS, _FEWEST_ROWS = 768, 96
_MULTIPLICATIONS_PER_ELEMENT = 16
"""About this many multiplications take as long as moving one element."""

_ONE_GROUP = Longs(np.zeros((1, 4), np.int64))


class LeftMatrix(NamedTuple):
    """The left matrix of the GEMM: a row for each of the `height` windows of an image."""

    geometry: Geometry
    span: int
    pixel_bytes: int
    height: int
    padding: int = 0
    sources: tuple[TapSource, ...] = ()
    is_matrix: bool = False
    """Whether the rows lie one after another, with no window."""

    @staticmethod
    @memoised
    def of_matrix(height: int, stride: int) -> "LeftMatrix":
        line = geometry((1, 1, height, 0), (1, 1, height), Window((1, 1)))
        return LeftMatrix(line, 1, stride, height, is_matrix=True)

    @classmethod
    def of_image(
        cls, x: Tensor, y: Tensor, window: Window, groups: int, padding: int = 0
    ) -> "LeftMatrix":
        height, pixel_bytes = math.prod(y.shape[:3]), x.shape[3] * x.dtype.itemsize
        if is_pointwise(x, y, window):
            return cls.of_matrix(height, pixel_bytes)
        adjacent = groups == 1 and window.dilations[1] == 1
        span = window.kernel[1] if adjacent else 1
        return cls(geometry(x.shape, y.shape, window), span, pixel_bytes, height, padding)

    @property
    def taps(self) -> int:
        return self.geometry.kernel_height * self.geometry.kernel_width // self.span


def is_pointwise(x: Tensor, y: Tensor, window: Window) -> bool:
    plain = window.kernel == window.strides == (1, 1) and window.before == (0, 0)
    return plain and x.shape[:3] == y.shape[:3]


def _call(
    builder: WorkloadBuilder,
    rows: LeftMatrix,
    form: Form,
    panels: Panels,
    weights: Bytes,
    bias: Array,
    groups: Longs,
) -> Call:
    """Cuts the rows into blocks, each of which stays in the cache while it meets every panel."""
    row_bytes = form.word * form.taps * form.depth
    count = len(groups.base) if isinstance(groups.base, np.ndarray) else 1
    most = min(max(cache_bytes(2) // (2 * row_bytes), _FEWEST_ROWS), _MOST_ROWS)
    work = form.column_bytes * form.columns // (4 * _MULTIPLICATIONS_PER_ELEMENT)

    def for_rows(height: int) -> Sizes:
        share, across = builder.per_part(count * height, work), panels.total
        if share < _FEWEST_ROWS and count == 1:  # Too few rows to share, so threads take panels.
            across = builder.per_part(panels.total, height * work // panels.total)
            share = height if panels.total >= 2 * builder.threads else max(share, 2 * ROW_MULTIPLE)
        down = evened(height, min(most, share), ROW_MULTIPLE)
        pitch = down + TABLE_PADDING
        patches = aligned(8 * pitch * rows.taps)
        fields = {
            "height": height,
            "rows_per_part": down,
            "panels_per_part": across,
            "pitch": pitch,
            "patches": patches,
        }
        parts = count * ceil_div(height, down) * ceil_div(panels.total, across)
        return Sizes(fields, parts, patches + (rows.span > 1) * down * row_bytes + 4)

    def for_matrix(height: int) -> Sizes:
        fields, parts, scratch = for_rows(height)
        return Sizes(
            {**fields, "geometry.width": height, "geometry.out_width": height}, parts, scratch
        )

    fields, parts, scratch = for_rows(rows.height)
    arguments = IndirectConvolution(
        rows.geometry,
        rows.span,
        rows.pixel_bytes,
        builder.input(0),
        Bytes(padding(4 * form.depth, rows.padding)),
        panels,
        weights,
        Bytes(bias),
        builder.target(len(builder.op.inputs) if rows.sources else residual_index(builder.op)),
        groups,
        sources=list(rows.sources),
        joined=len(rows.sources),
        **fields,
    )
    resize = for_matrix if rows.is_matrix and count == 1 else None
    return Call(kernel("indirect_convolution.convolve"), arguments, parts, scratch, resize)


def packed_weights(
    builder: WorkloadBuilder, index: int, form: Form, view: Tensor
) -> tuple[Bytes, list[Call]]:
    """Packs the input `index`, seen as [..., columns].

    A constant is packed now. Anything else is packed at each run, by the calls that are returned.
    """
    groups = view.size // (form.taps * form.depth * form.columns)

    def group_axes() -> int:
        return next(i for i in range(view.rank) if math.prod(view.shape[:i]) == groups)

    if view.is_constant:

        def pack(weights: Array) -> Array:
            return form.pack(weights.reshape(groups, *view.shape[group_axes() :]))

        return Bytes(builder.packed(view, form, pack)), []
    split = group_axes()
    target, calls, size = builder.shared(groups * form.nbytes), [], form.word
    for column, width, padded in form.strips:
        piece = view.sliced(view.rank - 1, range(column, column + width))
        outer = [form.nbytes // size * math.prod(view.shape[i + 1 : split]) for i in range(split)]
        inner = [padded * math.prod(view.shape[i + 1 : -1]) for i in range(split, view.rank - 1)]
        source = builder.input(index).at(size * (piece.offset - view.offset)), piece.strides
        place = target.at(column * form.column_bytes), (*outer, *inner, 1)
        calls.append(copy_call(builder, piece.shape, size, source, place))
        if width < padded and view.dtype == FLOAT16:  # Stale values there could overflow.
            shape, rest = (*piece.shape[:-1], padded - width), (place[0].at(size * width), place[1])
            zeros = Bytes(padding(size)), (0,) * len(shape)
            calls.append(copy_call(builder, shape, size, zeros, rest))
    return target, calls


def packed_bias(builder: WorkloadBuilder, bias: Tensor, groups: int = 1) -> Array:
    dtype = builder.op.output.dtype
    form = "bias", groups, dtype.char
    return builder.packed(bias, form, lambda values: padded_vector(values.astype(dtype), groups))


def matmul(builder: WorkloadBuilder, primitive: primitives.MatMul) -> list[Call]:
    (a, b, bias), y = builder.op.inputs[:3], builder.op.output
    form = Form.of_floats(y.dtype, 1, b.shape[-2], b.shape[-1])
    for axis in range(b.rank - 2):  # Weights that several products share are packed once.
        b = b if b.strides[axis] else b.sliced(axis, range(1))
    weights, calls = packed_weights(builder, 1, form, b)
    groups = _ONE_GROUP
    if a.rank > 2:
        spread = Tensor.new("uint8", b.shape[:-2]).broadcast(a.shape[:-2]).strides
        groups = offsets(
            a.shape[:-2],
            byte_strides(a)[:-2],
            tuple(stride * form.nbytes for stride in spread),
            (0,) * len(spread),
            byte_strides(y)[:-2],
        )
    rows = LeftMatrix.of_matrix(a.shape[-2], byte_strides(a)[-2])
    panels = form.panels(finish(primitive.activations, y.dtype))
    return [*calls, _call(builder, rows, form, panels, weights, packed_bias(builder, bias), groups)]


def by_group(weights: Tensor, groups: int) -> Tensor:
    """The weights as [groups, height, width, inputs, outputs]."""
    return weights.viewed((groups, weights.shape[0] // groups, *weights.shape[1:])).moved(1, -1)


def grouped_call(
    builder: WorkloadBuilder,
    rows: LeftMatrix,
    form: Form,
    panels: Panels,
    packed: Bytes,
    biases: Array,
) -> Call:
    """One GEMM for each group of a convolution. `biases` has an equal part for each group."""
    (x, weights), y = builder.op.inputs[:2], builder.op.output
    inputs, outputs = weights.shape[3] * x.dtype.itemsize, form.columns * y.dtype.itemsize
    count = y.shape[3] // form.columns
    sizes = (inputs,), (form.nbytes,), (biases.nbytes // count,), (outputs,)
    groups = offsets((count,), *sizes) if count > 1 else _ONE_GROUP
    return _call(builder, rows, form, panels, packed, biases, groups)


def float_convolution(
    builder: WorkloadBuilder, primitive: primitives.Convolution, rows: LeftMatrix | None = None
) -> list[Call]:
    (x, weights, bias), y, groups = builder.op.inputs[:3], builder.op.output, primitive.groups
    rows = rows or LeftMatrix.of_image(x, y, primitive.window, groups)
    depth = math.prod(weights.shape[1:]) // rows.taps
    form = Form.of_floats(y.dtype, rows.taps, depth, y.shape[3] // groups)
    packed, calls = packed_weights(builder, 1, form, by_group(weights, groups))
    panels = form.panels(finish(primitive.activations, y.dtype))
    biases = packed_bias(builder, bias, groups)
    return [*calls, grouped_call(builder, rows, form, panels, packed, biases)]
