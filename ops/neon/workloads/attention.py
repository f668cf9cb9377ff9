"""Fused attention."""

import math

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.tensor import Tensor, type_name
from edgepool.ops.neon.jit.arguments import AttentionArguments, Move, Packing
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import kernel
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.microkernels import TABLE_PADDING
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.copying import mover
from edgepool.ops.neon.workloads.epilogue import finish
from edgepool.ops.neon.workloads.layout import aligned, byte_strides, evened, offsets
from edgepool.ops.neon.workloads.packing import ROW_MULTIPLE, Form
from edgepool.ops.runtime.cores import cache_bytes


def _packings(form: Form, matrix: Tensor) -> list[Packing]:
    row, column = byte_strides(matrix)[-2:]
    return [
        Packing(
            mover(form.word, form.depth, width, matrix.strides[-2:], (padded, 1)),
            Move(
                Bytes(None, first * column),
                row,
                column,
                Bytes(None, first * form.column_bytes),
                form.word * padded,
                form.word,
                form.depth,
                width,
            ),
        )
        for first, width, padded in form.strips
    ]


def attention(builder: WorkloadBuilder, primitive: primitives.Attention) -> list[Call]:
    (q, k, v, mask), y = builder.op.inputs, builder.op.output
    *batch, queries, keys = mask.shape
    key_form = Form.of_floats(y.dtype, 1, k.shape[-2], keys)
    value_form, size = Form.of_floats(y.dtype, 1, keys, v.shape[-1]), y.dtype.itemsize
    score_stride = size * key_form.padded_columns
    block = evened(queries, max(cache_bytes(1) // (2 * score_stride), ROW_MULTIPLE), ROW_MULTIPLE)
    scores_at = aligned(key_form.nbytes) + aligned(value_form.nbytes)
    logits_at = scores_at + (size < 4) * block * score_stride
    table_at, stride = logits_at + block * 4 * key_form.padded_columns, mask.strides[-1]
    statistics_at = table_at + 8 * (block + TABLE_PADDING)
    arguments = AttentionArguments(
        builder.input(0),
        builder.input(1),
        builder.input(2),
        builder.input(3),
        builder.output(),
        offsets(tuple(batch), *(byte_strides(x)[:-2] for x in (q, k, v, mask, y))),
        queries,
        keys,
        size * q.strides[-2],
        4 * mask.strides[-2],
        stride,
        size * y.strides[-2],
        primitive.scale,
        primitive.clears_nan,
        _packings(key_form, k),
        key_form.panels(finish(())),
        _packings(value_form, v),
        value_form.panels(finish(())),
        aligned(key_form.nbytes),
        scores_at,
        logits_at,
        score_stride,
        table_at,
        statistics_at,
        block,
        value_form.columns,
    )
    code = kernel("attention.attend", stride if stride in (0, 1) else -1, type_name(y.dtype))
    return [Call(code, arguments, math.prod(batch), statistics_at + 4 * block)]
