"""The best classes of each row."""

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch
from edgepool.ops.wire import travels

INDEX, SCORE = "top_index", "top_score"
DROPPED = -1
"""The index in a place whose class scored too little. The score there is NaN."""

_MOST_PASSES = 16
"""Up to this k, finding one maximum after another is faster than sorting."""


@travels
@immutable
class BestClasses:
    """Replaces the column `name`. Of equal scores the lower index wins, and NaN comes last."""

    name: str
    k: int
    min_score: float | None = None

    def apply(self, batch: Batch) -> Batch:
        scores = np.asarray(batch.columns[self.name]).reshape(len(batch), -1)
        index = _best(scores.astype(np.float64), self.k)
        top = {INDEX: index, SCORE: np.take_along_axis(scores, index, axis=1)}
        if self.min_score is not None:
            is_kept = top[SCORE] >= self.min_score
            top[INDEX] = np.where(is_kept, index, DROPPED)
            top[SCORE] = np.where(is_kept, top[SCORE], np.float32("nan"))
        return batch.with_columns({**top, **batch.without(self.name)})


def _best(scores: Array, k: int) -> Array:
    if k > _MOST_PASSES or not np.isfinite(scores).all():
        return np.argsort(-scores, axis=1, kind="stable")[:, :k].astype(np.int64)
    index = np.empty((len(scores), k), np.int64)
    rows = np.arange(len(scores))
    for rank in range(k):
        index[:, rank] = scores.argmax(axis=1)
        scores[rows, index[:, rank]] = -np.inf
    return index
