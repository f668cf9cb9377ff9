"""How well a graph's results agree with float32's, by what the job gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.batch import Batch, RowStep
from edgepool.ops.rows.findings import FOUND
from edgepool.ops.rows.masks import FindClasses
from edgepool.ops.rows.objects import FindObjects
from edgepool.ops.rows.row_axis import Leave
from edgepool.ops.rows.top_k import BestClasses

_CHANGED_CLASSES, _SCORE_ERROR, _RIVALS = 0.035, 0.2, 4
_FOR_OTHER_RIVALS = 1.5
"""ImageNet classifiers change class about this much more often than the runner-up explains."""

_BOX_ERROR, _FEWEST_BOXES, _SAME_OBJECT = 0.08, 8, 0.5
_CHANGED_PIXELS, _COSINE_LOSS, _RELATIVE_ERROR = 0.03, 0.007, 0.02
_FAR_SMALLER = 4
_WORST_ROW = 4
"""No row's error may be more than so many times what their mean may be."""


class Verdict(NamedTuple):
    """`strain` is the error as a share of what `auto` allows. It grows in step with the noise."""

    measure: str
    agreement: float
    strain: float


Measure: TypeAlias = Callable[[Batch, Batch], Verdict]
"""Takes a graph's outputs for the same rows, in float32 and then in another precision."""


def measure_for(graph: FrozenGraph, after: Sequence[RowStep], embeds: bool) -> Measure:
    """`after` are the steps that follow the graph."""
    names = [port.name for port in graph.outputs]
    leave = next((step for step in after if isinstance(step, Leave)), Leave(()))
    for step in after:
        if isinstance(step, BestClasses):
            return partial(_top_classes, step.name)
        if isinstance(step, FindObjects):
            return partial(_boxes, leave, step)
        if isinstance(step, FindClasses):
            return partial(_pixel_classes, step)
    last = [node.kind for node in graph.nodes if names[0] in node.outputs]
    if len(names) == 1 and (embeds or last == ["L2Normalization"]):
        return partial(_cosine, names[0])
    if len(names) == 1 and (last == ["Softmax"] or "logit" in names[0].lower()):
        return partial(_top_classes, names[0])
    return partial(_relative_error, names)


def _relative_error(names: Sequence[str], exact: Batch, other: Batch) -> Verdict:
    """That of the worst output, beside the spread of its values. Integers count if they differ."""
    worst = strain = 0.0
    for name in names:
        pairs = list(zip(exact.columns[name], other.columns[name], strict=True))
        is_real, spread = pairs[0][0].dtype.kind == "f", _spread([x for x, _ in pairs])
        errors = np.array([_row_error(x, y, spread) for x, y in pairs])
        worst = max(worst, float(errors.mean()))
        strain = max(strain, worst, errors.max() / _WORST_ROW * is_real)
    return Verdict("1 - relative error", max(1 - worst, 0), strain / _RELATIVE_ERROR)


def _spread(rows: Sequence[Array]) -> Array | float:
    """Fields that are far smaller than the rest, as scores beside coordinates, get their own.

    The fields lie along the shortest axis.
    """
    values = np.concatenate([np.ravel(x) for x in rows]).astype(float)
    spread = float(values.std() or np.abs(values).max() or 1) if values.size else 1
    sides = np.array([np.shape(x) for x in rows])
    if not (axes := np.flatnonzero((sides == sides[0]).all(axis=0) & (sides[0] > 1))).size:
        return spread
    axis = min(axes, key=lambda axis: sides[0, axis])
    others = tuple(set(range(sides.shape[1])) - {axis})
    squares = sum(np.square(x, dtype=float).sum(others, keepdims=True) for x in rows)
    if not (sizes := np.sqrt(squares * sides[0, axis] / max(values.size, 1))).any():
        return spread
    least = np.quantile(sizes[sizes > 0], 0.25, method="lower")
    return np.asarray(np.minimum(spread, _FAR_SMALLER * np.maximum(sizes, least)))


def _row_error(x: Array, y: Array, spread: Array | float) -> float:
    if x.shape != y.shape or not x.size:
        return float(x.shape != y.shape)
    if x.dtype.kind != "f":
        return float(np.mean(x != y))
    return math.sqrt(np.mean(np.square((x.astype(float) - y) / spread)))


def _vectors(name: str, batch: Batch) -> Array | None:
    """The output as [rows, length], if each row has one vector of more than one value."""
    column = batch.columns[name]
    if not isinstance(column, np.ndarray) or sum(side > 1 for side in column.shape[1:]) != 1:
        return None
    return column.reshape(len(column), -1).astype(float)


def _cosine(name: str, exact: Batch, other: Batch) -> Verdict:
    x, y = _vectors(name, exact), _vectors(name, other)
    if x is None or y is None:
        return _relative_error([name], exact, other)
    x, y = (z / np.linalg.norm(z, axis=1, keepdims=True).clip(1e-30) for z in (x, y))
    losses = np.square(x - y).sum(axis=1) / 2
    loss = max(losses.mean(), losses.max() / _WORST_ROW)
    return Verdict("cosine", 1 - losses.mean(), math.sqrt(loss / _COSINE_LOSS))


def _top_classes(name: str, exact: Batch, other: Batch) -> Verdict:
    """A few dozen rows are too few to count changes of class in.

    So their share is foretold from how often the best class has a close rival, and how far the
    leads over the rivals move.
    """
    x, y = _vectors(name, exact), _vectors(name, other)
    if x is None or y is None:
        return _relative_error([name], exact, other)
    is_same = x.argmax(axis=1) == y.argmax(axis=1)
    if 0 <= x.min() <= x.max() <= 1:
        x, y = np.log(x.clip(1e-30)), np.log(y.clip(1e-30))
    best = np.argsort(-x, axis=1)[:, : _RIVALS + 1]
    leads, others = (z[:, :1] - z[:, 1:] for z in (np.take_along_axis(z, best, 1) for z in (x, y)))
    width = max(np.median(leads[:, 0]) / 2, 1e-30)
    closeness = np.exp(-leads[:, 0] / width).mean() / width
    foretold = _FOR_OTHER_RIVALS * closeness * np.abs(leads - others).mean() / 2
    changes = np.sum(~is_same)
    counted = (changes - 2 * math.sqrt(changes)) / len(x)  # Less what chance may have added.
    error = np.mean((x - y).std(axis=1) / x.std(axis=1).clip(1e-30)) if x.shape[1] > _RIVALS else 0
    strain = max(max(foretold, counted) / _CHANGED_CLASSES, error / _SCORE_ERROR)
    return Verdict("top classes", is_same.mean(), strain)


def _boxes(leave: Leave, find: FindObjects, exact: Batch, other: Batch) -> Verdict:
    """The share of either side's boxes that the other has too, perhaps with a weaker score.

    Whether there are enough depends on float32's alone, so all trials get the same measure.
    """
    lenient = replace(find, min_score=find.min_score / 2, wanted=())
    sides = [lenient.apply(leave.apply(batch)).columns[FOUND] for batch in (exact, other)]
    if sum(np.sum(boxes[:, 1] >= find.min_score) for boxes in sides[0]) < _FEWEST_BOXES:
        return _relative_error(find.names, exact, other)
    matches = np.array(
        [
            _match(box, candidates)
            for pair in zip(*sides, strict=True)
            for boxes, candidates in (pair, pair[::-1])
            for box in boxes[boxes[:, 1] >= find.min_score]
        ]
    )
    overlaps, changes = matches.T
    error = np.mean((1 - overlaps).clip(max=0.2) / 2 + changes.clip(max=0.2))
    return Verdict("boxes", np.mean(overlaps >= _SAME_OBJECT), error / _BOX_ERROR)


def _match(box: Array, candidates: Array) -> tuple[float, float]:
    """The overlap with the nearest candidate of its class, and the difference in score."""
    if not len(others := candidates[candidates[:, 0] == box[0]]):
        return 0, box[1]
    sides = np.minimum(box[4:], others[:, 4:]) - np.maximum(box[2:4], others[:, 2:4])
    shared = sides.clip(0).prod(axis=1)
    areas = (box[4:] - box[2:4]).prod() + (others[:, 4:] - others[:, 2:4]).prod(axis=1)
    nearest = np.argmax(overlaps := shared / (areas - shared))
    return overlaps[nearest], abs(box[1] - others[nearest, 1])


def _pixel_classes(find: FindClasses, exact: Batch, other: Batch) -> Verdict:
    """Pixels that both sides give the commonest class are background, and count for little."""
    x, y = (
        np.concatenate(
            [find.best_classes(np.asarray(row)).ravel() for row in batch.columns[find.name]]
        )
        for batch in (exact, other)
    )
    foreground = 1 - np.unique(x, return_counts=True)[1].max() / len(x)
    changed = np.mean(x != y)
    return Verdict("pixel classes", 1 - changed, changed / max(foreground, 0.05) / _CHANGED_PIXELS)
