"""The row step that turns a detector's outputs into boxes in the upright photo's own pixels."""

from collections.abc import Sequence

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.decode import PLACE
from edgepool.ops.rows.detectors import Candidates, Head, Reading, candidates
from edgepool.ops.rows.findings import FOUND, SIZE
from edgepool.ops.wire import travels

MOST_OBJECTS = 300


@travels
@immutable
class FindObjects:
    """Replaces the columns `names`. If any classes are `wanted`, the others are dropped.

    Of two boxes of one class whose intersection over union is above `iou`, the weaker is dropped.
    """

    head: Head
    names: tuple[str, ...]
    classes: int
    min_score: float
    iou: float
    wanted: tuple[int, ...] = ()

    def apply(self, batch: Batch) -> Batch:
        places = np.asarray(batch.columns[PLACE])
        outputs = zip(*(batch.columns[name] for name in self.names), strict=True)
        found, others = list(map(self._objects, outputs, places)), batch.without(*self.names, PLACE)
        return batch.with_columns({**others, FOUND: found, SIZE: places[:, 0].astype(int)})

    def _objects(self, outputs: Sequence[Array], place: Array) -> Array:
        size, scale, offset, frame = place
        found = candidates(self.head, outputs, Reading(frame, self.classes, self.min_score))
        boxes = (found.boxes.reshape(-1, 2, 2) * scale + offset).clip(0, size)
        is_eligible = (boxes[:, 1] > boxes[:, 0]).all(axis=1)  # A box may lie wholly in padding.
        if self.wanted:
            is_eligible &= np.isin(found.classes, self.wanted)
        order = np.argsort(-found.scores, kind="stable")
        kept = _unsuppressed(found, order[is_eligible[order]], self.iou)
        lines = found.classes[kept], found.scores[kept], boxes[kept].reshape(-1, 4)
        return np.column_stack(lines).astype(np.float32)


def _unsuppressed(found: Candidates, order: Array, iou: float) -> list[int]:
    """Non-maximum suppression within each class, of the candidates in `order`."""
    starts, ends = found.boxes[:, :2], found.boxes[:, 2:]
    areas, kept = (ends - starts).prod(axis=1), list[int]()
    while len(order) and len(kept) < MOST_OBJECTS:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(ends[best], ends[order]) - np.maximum(starts[best], starts[order])
        shared = np.maximum(sides, 0).prod(axis=1)
        is_apart = shared <= iou * (areas[best] + areas[order] - shared)
        order = order[is_apart | (found.classes[order] != found.classes[best]) | (iou >= 1)]
    return kept
