"""Attention one head at a time, with the scores of a block of queries kept in the cache."""

import math
import operator
from collections.abc import Callable
from typing import Any

from edgepool.ops.neon.jit.arguments import AttentionArguments, Move, Packing, Panels
from edgepool.ops.neon.jit.memory import Bytes
from edgepool.ops.neon.jit.simd import call, intrinsic, jit, loop
from edgepool.ops.neon.jit.value import Value, at_least, fma, lanes_of
from edgepool.ops.neon.jit.vectors import (
    address,
    floats,
    load,
    load_every,
    longs,
    splat,
    store,
    sweep,
    typed,
)
from edgepool.ops.neon.kernels.folding import Along, Place
from edgepool.ops.neon.kernels.gemm import list_rows, plain_gemm
from edgepool.ops.neon.kernels.maths import exp_of_negative

_CACHE_LINE = 64


@jit
def _pack(packings: list[Packing], panels: Panels, source: Bytes, target: Bytes) -> None:
    for index in range(panels.total):
        code, m = packings[index]
        start, end = source + address(m.source), target + address(m.target)
        move = Move(
            start,
            m.source_row,
            m.source_column,
            end,
            m.target_row,
            m.target_column,
            m.rows,
            m.columns,
        )
        call(code, move)


@intrinsic
def _exponentials(a: AttentionArguments, logits: Value, scores: Value, statistic: Value) -> None:
    """Exponentiates a row of logits. `statistic` goes from its maximum to 1 / its sum."""
    walk, top = Along(a.keys), statistic[0]
    total = walk.fold(
        operator.add, splat(0), lambda p: p.store(scores, exp_of_negative(p.load(logits) - top))
    )
    walk.give(statistic, lambda total: 1 / total, total)


@intrinsic
def _clear_row(scores: Value, length: Value, statistic: Value) -> None:
    walk = Along(length)
    walk.each(lambda place: place.store(scores, splat(0)))
    walk.give(statistic, lambda one: one, splat(1))


@intrinsic
def _rescale(out: Value, length: Value, factor: Value) -> None:
    for at, count in sweep(length, lanes_of(out.kind.dtype)):
        store(out + at, load(out + at, count) * factor, count)


@intrinsic
def _clear(start: Value, nbytes: Value) -> None:
    for at in loop(0, nbytes, _CACHE_LINE):
        store(start + at, splat(0, "uint8", _CACHE_LINE))


def attend(mask_column: int, element: str) -> Callable[..., None]:
    """`mask_column` is the mask's stride along the keys: 0, 1, or -1 for any.

    Each pass of the softmax goes over all rows of a block, so that none waits for the one before.
    """

    elements, widening = typed(element), 2 if element == "float16" else 1

    @intrinsic
    def masked_maximum(
        a: AttentionArguments, scores: Value, mask: Value, logits: Value, top: Value
    ) -> None:
        stride: Any = a.mask_column if mask_column < 0 else mask_column

        def masked(place: Place) -> Value:
            masking = load_every(mask + place.offset * stride, stride, place.count)
            return place.store(logits, fma(place.load(scores), a.scale, masking))

        walk = Along(a.keys)
        walk.give(top, lambda top: top, walk.fold(at_least, splat(-math.inf), masked))

    def kernel(a: AttentionArguments, head: int, scratch: Bytes) -> None:
        offsets, table = a.heads + 5 * head, longs(scratch + a.table_at)
        values, scores = scratch + a.values_at, scratch + a.scores_at
        logits, pitch = scratch + a.logits_at, widening * a.score_stride
        if widening > 1:  # Stale halves in the panels' padding could overflow.
            _clear(scratch, a.scores_at)
        _pack(a.key_packing, a.key_panels, a.k + offsets[1], scratch)
        _pack(a.value_packing, a.value_panels, a.v + offsets[2], values)
        first, statistics = 0, floats(scratch + a.statistics_at)
        while first < a.queries:
            height = min(a.queries_per_block, a.queries - first)
            queries = list_rows(table, a.q + (offsets[0] + first * a.q_stride), a.q_stride, height)
            plain_gemm(a.key_panels, queries, scratch, scores, a.score_stride)
            for row in range(height):
                mask = a.mask + (offsets[3] + (first + row) * a.mask_stride)
                own, wide = elements(scores + row * a.score_stride), floats(logits + row * pitch)
                masked_maximum(a, own, floats(mask), wide, statistics + row)
            for row in range(height):
                own, wide = elements(scores + row * a.score_stride), floats(logits + row * pitch)
                _exponentials(a, wide, own, statistics + row)
                if a.clears_nan and math.isnan(statistics[row]):
                    _clear_row(own, a.keys, statistics + row)
            weights = list_rows(table, scores, a.score_stride, height)
            out = a.out + (offsets[4] + first * a.out_stride)
            plain_gemm(a.value_panels, weights, values, out, a.out_stride)
            for row in range(height):
                _rescale(elements(out + row * a.out_stride), a.value_width, statistics[row])
            first += height

    return kernel
