"""Attention one head at a time, with the scores of a block of queries kept in the cache."""

from collections.abc import Callable
from typing import Any

from edgepool.ops.neon.arguments import Attention, Move, Packing, Panels
from edgepool.ops.neon.kernels.axis import softmax
from edgepool.ops.neon.kernels.folding import Along, Place
from edgepool.ops.neon.kernels.panels import list_rows, plain_product
from edgepool.ops.neon.kernels.simd import call, intrinsic, jit
from edgepool.ops.neon.kernels.value import Value
from edgepool.ops.neon.kernels.vectors import address, floats, load_every, longs
from edgepool.ops.neon.memory import Bytes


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


def attend(mask_step: int) -> Callable[..., None]:
    """`mask_step` is the mask's stride along the keys: 0, 1, or -1 for any."""

    @intrinsic
    def weigh(a: Attention, scores: Value, mask: Value) -> None:
        step: Any = a.mask_step if mask_step < 0 else mask_step

        def logits(place: Place) -> Value:
            masking = load_every(mask + place.offset * step, step, place.count)
            return place.load(scores) * a.scale + masking

        softmax(Along(a.keys), logits, scores)

    def kernel(a: Attention, head: int, scratch: Bytes) -> None:
        offsets, table = a.heads + 5 * head, longs(scratch + a.table_at)
        values, scores = scratch + a.values_at, scratch + a.scores_at
        _pack(a.key_packing, a.key_panels, a.k + offsets[1], scratch)
        _pack(a.value_packing, a.value_panels, a.v + offsets[2], values)
        first = 0
        while first < a.queries:
            height = min(a.queries_per_block, a.queries - first)
            queries = list_rows(table, a.q + (offsets[0] + first * a.q_stride), a.q_stride, height)
            plain_product(a.key_panels, queries, scratch, scores, a.score_stride)
            for row in range(height):
                mask = a.mask + (offsets[3] + (first + row) * a.mask_stride)
                weigh(a, floats(scores + row * a.score_stride), floats(mask))
            weights = list_rows(table, scores, a.score_stride, height)
            out = a.out + (offsets[4] + first * a.out_stride)
            plain_product(a.value_panels, weights, values, out, a.out_stride)
            first += height

    return kernel
