"""Reads the outputs of each family of detectors as candidates for one photo's objects."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import Array

Head = Literal[
    "yolov8", "yolov8_rows", "yolov5", "yolox", "chosen", "rt_detr", "ssd", "detr", "detr_sigmoid"
]

_STRIDES = (8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)
_MOST_SHARE = 2.0
"""Exports give boxes in pixels or as shares of the frame, and do not say which. If no coordinate of
any candidate is above this, they are shares."""

_MOST_LOG_SIZE = 16.0
"""YOLOX is exported with sizes in pixels, or as logarithms that no candidate has above this."""


class Candidates(NamedTuple):
    """Boxes are left, top, right and bottom in the model's pixels."""

    boxes: Array
    scores: Array
    classes: Array


class Reading(NamedTuple):
    """`frame` is the width and height of the model's input."""

    frame: Array
    classes: int
    min_score: float


def candidates(head: Head, outputs: Sequence[Array], reading: Reading) -> Candidates:
    """Those with at least the least score. Each has its best class only."""
    tables = [x.reshape(-1, x.shape[-1]).astype(np.float32, copy=False) for x in outputs]
    with np.errstate(all="ignore"):
        return _READERS[head](reading, *tables)


def grid_strides(cells: int, width: int, height: int) -> tuple[int, ...] | None:
    """The strides of YOLO's grids, if they come to this many cells."""

    def fits(strides: tuple[int, ...]) -> bool:
        return sum(-(-width // stride) * -(-height // stride) for stride in strides) == cells

    return next(filter(fits, _STRIDES), None)


def _yolov8_rows(reading: Reading, rows: Array) -> Candidates:
    """A row is a centre, a size, and a score for each class. Masks or keypoints may follow."""
    kept, scores, classes = _best_class(reading, rows[:, 4 : 4 + reading.classes])
    return Candidates(_corners(rows[kept, :4]) * _unit(reading, rows[:, :2]), scores, classes)


def _yolov5(reading: Reading, rows: Array) -> Candidates:
    """The chance of any object comes before the classes, and multiplies them."""
    unit, rows = _unit(reading, rows[:, :2]), rows[rows[:, 4] >= reading.min_score]
    kept, scores, classes = _best_class(reading, rows[:, 5 : 5 + reading.classes] * rows[:, 4:5])
    return Candidates(_corners(rows[kept, :4]) * unit, scores, classes)


def _yolox(reading: Reading, rows: Array) -> Candidates:
    """As YOLOv5, but a centre is counted from its cell, and both it and the size in strides."""
    width, height = map(int, reading.frame)
    strides = grid_strides(len(rows), width, height)
    if strides is None or (rows[:, 2:4] > _MOST_LOG_SIZE).any():
        return _yolov5(reading, rows)
    grids = [np.indices((-(-height // s), -(-width // s)))[::-1].reshape(2, -1).T for s in strides]
    steps = np.repeat(strides, list(map(len, grids)))[:, np.newaxis]
    rows = rows.copy()
    rows[:, :2] = (rows[:, :2] + np.concatenate(grids)) * steps
    rows[:, 2:4] = np.exp(rows[:, 2:4]) * steps
    return _yolov5(reading, rows)


def _chosen(reading: Reading, rows: Array) -> Candidates:
    """The model has picked its boxes. A row is two corners, a score and a class."""
    kept = rows[_passes(reading, rows[:, 4])]
    return Candidates(kept[:, :4] * _unit(reading, rows[:, :4]), kept[:, 4], kept[:, 5].round())


def _rt_detr(reading: Reading, rows: Array) -> Candidates:
    """As `_chosen`, but a box is a centre and a size."""
    return _chosen(reading, np.hstack([_corners(rows[:, :4]), rows[:, 4:]]))


def _ssd(reading: Reading, boxes: Array, classes: Array, scores: Array) -> Candidates:
    """TFLite's post-process gives top, left, bottom and right as shares of the frame."""
    kept = _passes(reading, scores[0])
    corners = boxes[kept][:, [1, 0, 3, 2]] * np.tile(reading.frame, 2)
    return Candidates(corners, scores[0, kept], classes[0, kept])


def _detr(reading: Reading, logits: Array, boxes: Array) -> Candidates:
    """The last class stands for no object."""
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return _queries(reading, powers[:, :-1] / powers.sum(axis=1, keepdims=True), boxes)


def _queries(reading: Reading, chances: Array, boxes: Array) -> Candidates:
    kept, scores, classes = _best_class(reading, chances)
    return Candidates(_corners(boxes[kept]) * np.tile(reading.frame, 2), scores, classes)


def _best_class(reading: Reading, chances: Array) -> tuple[Array, Array, Array]:
    """The places of the candidates that pass, with their scores and classes."""
    best = chances.max(axis=1)
    kept = _passes(reading, best)
    return kept, best[kept], chances[kept].argmax(axis=1)


def _passes(reading: Reading, scores: Array) -> Array:
    """A score of zero marks an unused place."""
    return np.flatnonzero((scores >= reading.min_score) & (scores > 0))


def _unit(reading: Reading, coordinates: Array) -> Array:
    return np.ones(4) if (coordinates > _MOST_SHARE).any() else np.tile(reading.frame, 2)


def _corners(boxes: Array) -> Array:
    centres, reaches = boxes[:, :2], boxes[:, 2:] / 2
    return np.hstack([centres - reaches, centres + reaches])


_READERS: dict[Head, Callable[..., Candidates]] = {
    "yolov8": lambda reading, columns: _yolov8_rows(reading, columns.T),
    "yolov8_rows": _yolov8_rows,
    "yolov5": _yolov5,
    "yolox": _yolox,
    "chosen": _chosen,
    "rt_detr": _rt_detr,
    "ssd": _ssd,
    "detr": _detr,
    "detr_sigmoid": lambda reading, x, boxes: _queries(reading, 1 / (1 + np.exp(-x)), boxes),
}
