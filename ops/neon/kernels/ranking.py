"""Top-k and non-maximum suppression. Both take values best first from a heap of indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgepool.ops.neon.jit.arguments import Ranking
from edgepool.ops.neon.jit.memory import Floats, Ints
from edgepool.ops.neon.jit.simd import jit
from edgepool.ops.neon.jit.vectors import typed


@jit
def _precedes(values: Any, i: int, j: int, largest: bool) -> bool:
    """A NaN is larger than every number, and equal values keep their order."""
    a, b = (values[i], values[j]) if largest else (values[j], values[i])
    if a == b or (a != a and b != b):
        return i < j
    return bool(a > b or a != a)


@jit
def _sink(heap: Ints, size: int, at: int, values: Any, largest: bool) -> None:
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _precedes(values, heap[child + 1], heap[child], largest):
            child += 1
        if not _precedes(values, heap[child], heap[at], largest):
            return
        heap[at], heap[child], at = heap[child], heap[at], child


@jit
def _heapify(heap: Ints, size: int, values: Any, largest: bool) -> None:
    for at in range(size // 2 - 1, -1, -1):
        _sink(heap, size, at, values, largest)


@jit
def _pop(heap: Ints, size: int, values: Any, largest: bool) -> int:
    best: int = heap[0]
    heap[0] = heap[size - 1]
    _sink(heap, size - 1, 0, values, largest)
    return best


def top_k(element: str, largest: int) -> Callable[..., None]:
    elements, order = typed(element), bool(largest)

    def kernel(r: Ranking, line: int, heap: Ints) -> None:
        values = elements(r.scores) + line * r.length
        for place in range(r.length):
            heap[place] = place
        _heapify(heap, r.length, values, order)
        for rank in range(r.limit):
            r.out[line * r.limit + rank] = _pop(heap, r.length - rank, values, order)

    return kernel


@jit
def _overlaps(a: Floats, b: Floats, overlap: float) -> bool:
    height, width = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    shared = height * width
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return bool(height > 0 and width > 0 and shared / union > np.float32(overlap))


def suppress() -> Callable[..., None]:
    elements = typed("float32")

    def kernel(r: Ranking, line: int, heap: Ints) -> None:
        batch, kind = divmod(line, r.classes)
        scores = elements(r.scores + batch * r.score_stride) + kind * r.length
        boxes, out, size, kept = r.boxes + batch * r.box_stride, r.out + line * r.limit, 0, 0
        for place in range(r.length):
            if scores[place] > np.float32(r.threshold):
                heap[size], size = place, size + 1
        _heapify(heap, size, scores, True)
        while size and kept < r.limit:
            best, size, earlier = _pop(heap, size, scores, True), size - 1, 0
            while earlier < kept and not _overlaps(
                boxes + 4 * best, boxes + 4 * out[earlier], r.overlap
            ):
                earlier += 1
            if earlier == kept:
                out[kept], kept = best, kept + 1
        for rank in range(kept, r.limit):
            out[rank] = -1

    return kernel
