"""Layers that choose among boxes."""

import math

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.indexing import take
from edgepool.ops.layers.movement import framed
from edgepool.ops.layers.ordering import top
from edgepool.ops.layers.reductions import collapse, without


def _halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes.sliced(boxes.rank - 1, range(2)), boxes.sliced(boxes.rank - 1, range(2, 4))


def _around(lowering: Lowering, centre: Tensor, size: Tensor) -> Tensor:
    half = lowering.apply("Mul", size, 0.5)
    corners = [lowering.apply(operation, centre, half) for operation in ("Sub", "Add")]
    return lowering.concatenate(corners, centre.rank - 1)


def _suppress(
    lowering: Lowering, boxes: Tensor, scores: Tensor, limit: int, overlap: float, threshold: float
) -> Tensor:
    limit = min(max(limit, 0), boxes.shape[1])
    inputs = [lowering.dense(lowering.cast(x, FLOAT32)) for x in (boxes, scores)]
    suppress = primitives.Suppress(overlap, threshold)
    return lowering.emit(suppress, inputs, (*scores.shape[:2], limit), np.int32)


@layer
class NonMaxSuppression(Layer):
    """The places [batch, classes, limit] of the boxes kept, best first, and then -1.

    A box is two opposite corners, or with `centred` its centre and its size.
    """

    centred: bool = False

    def lower(
        self,
        lowering: Lowering,
        boxes: Tensor,
        scores: Tensor,
        limit: Tensor | None = None,
        overlap: Tensor | None = None,
        threshold: Tensor | None = None,
    ) -> Tensor:
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ShapeError(f"{describe(scores)} are not the scores of {describe(boxes)}")
        settings = (
            lowering.integer(limit) if limit and limit.size else 0,
            lowering.number(overlap) if overlap and overlap.size else 0,
            lowering.number(threshold) if threshold and threshold.size else -math.inf,
        )
        if self.centred:
            boxes = _around(lowering, *_halves(boxes))
        else:
            corners = [lowering.apply(name, *_halves(boxes)) for name in ("Minimum", "Maximum")]
            boxes = lowering.concatenate(corners, 2)
        return _suppress(lowering, boxes, scores, *settings)


@layer
class DetectionPostProcess(Layer):
    """Decodes SSD boxes against anchors and suppresses them: boxes, classes, scores and a count.

    `per_class` suppresses within each class, keeping that many. Without it, boxes compete by their
    best class, and each comes with its `labels` best. Unused places are zero.
    """

    limit: int
    classes: int
    overlap: float
    threshold: float
    scales: tuple[float, ...]
    labels: int = 1
    per_class: int | None = None

    def lower(
        self, lowering: Lowering, codes: Tensor, scores: Tensor, anchors: Tensor
    ) -> tuple[Tensor, ...]:
        count = anchors.size // 4
        fits = codes.rank == scores.rank == 3 and codes.shape[:2] == scores.shape[:2] == (1, count)
        fits = fits and anchors.shape == (count, 4) and codes.shape[2] >= 4
        if not fits or scores.shape[2] - self.classes not in (0, 1) or not scores.size:
            raise ShapeError(f"{describe(codes)} and {describe(scores)} do not suit the anchors")
        if min(self.limit, self.classes, self.labels) < 1:
            raise ShapeError("it must keep at least one detection, of at least one class")
        boxes = self._decoded(lowering, codes.sliced(2, range(4)), anchors)
        scores = scores.sliced(2, range(scores.shape[2] - self.classes, scores.shape[2]))
        choose = self._by_best_class if self.per_class is None else self._within_classes
        kept, labels, chosen = choose(lowering, boxes, scores)
        used = lowering.apply("GreaterOrEqual", kept, 0)
        found = collapse(lowering, lowering.cast(used, FLOAT32), [1], primitives.Reduce("Sum"))

        def listed(x: Tensor) -> Tensor:
            """[1, kept, labels, width] as [1, limit * labels, width]."""
            x = lowering.apply("Where", used.viewed((*used.shape, 1, 1)), x, 0)
            x = lowering.reshape(x, (1, x.shape[1] * x.shape[2], x.shape[3]))
            spare = self.limit * self.labels - x.shape[1]
            return framed(lowering, x, {1: (0, spare)}, Tensor.of(0, x.dtype))

        boxes = take(lowering, boxes, kept, 1, 1).viewed((*kept.shape, 1, 4))
        columns = (x.viewed((*x.shape, 1)) for x in (lowering.cast(labels, FLOAT32), chosen))
        return (
            listed(boxes.broadcast((*labels.shape, 4))),
            *(without(listed(column), [2]) for column in columns),
            found.viewed((1,)),
        )

    def _decoded(self, lowering: Lowering, codes: Tensor, anchors: Tensor) -> Tensor:
        apply = lowering.apply
        shift, growth = _halves(apply("Div", codes, Tensor.of(self.scales, FLOAT32)))
        centre, size = _halves(anchors)
        centre = apply("Add", apply("Mul", shift, size), centre)
        return _around(lowering, centre, apply("Mul", apply("Exp", growth), size))

    def _kept(self, lowering: Lowering, boxes: Tensor, scores: Tensor, limit: int) -> Tensor:
        below = float(np.nextafter(np.float32(self.threshold), np.float32(-np.inf)))
        return _suppress(lowering, boxes, scores.moved(2, 1), limit, self.overlap, below)

    def _by_best_class(
        self, lowering: Lowering, boxes: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        best = collapse(lowering, scores, [2], primitives.Reduce("Max"))
        kept = without(self._kept(lowering, boxes, best, self.limit), [1])
        chosen, labels = top(
            lowering, take(lowering, scores, kept, 1, 1), min(self.labels, self.classes)
        )
        return kept, labels, chosen

    def _within_classes(
        self, lowering: Lowering, boxes: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        kept = self._kept(lowering, boxes, scores, self.per_class or 0)
        merits = take(lowering, scores.moved(2, 1), kept, 2, 2)
        merits = lowering.apply("Where", lowering.apply("Less", kept, 0), -math.inf, merits)
        chosen, order = top(
            lowering, lowering.reshape(merits, (1, kept.size)), min(self.limit, kept.size)
        )
        labels = lowering.apply("Div", order, kept.shape[2])
        kept = take(lowering, kept.viewed((1, kept.size)), order, 1, 1)
        return kept, labels.viewed((*kept.shape, 1)), chosen.viewed((*kept.shape, 1))
