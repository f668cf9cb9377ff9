"""Einstein summation, as matrix products."""

import math
import re
from collections import Counter
from typing import NamedTuple

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Tensor, broadcast_shapes
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.products import multiply
from edgepool.ops.layers.reductions import collapse, without

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def arranged(self, labels: list[str]) -> Tensor:
        return self.tensor.permuted([self.labels.index(label) for label in labels])

    def summed(self, lowering: Lowering, kept: set[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        total = collapse(lowering, self.tensor, axes, primitives.Reduce("Sum"))
        return _Labelled(without(total, axes), [label for label in self.labels if label in kept])


def _labels(term: str, hidden: int) -> list[str]:
    """The axes under an ellipsis are named by their distance from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(str(i) for i in range(hidden * bool(dots), 0, -1)), *after]


def _diagonal(x: Tensor, labels: list[str]) -> _Labelled:
    """A view in which axes that share a label become one axis, their diagonal."""
    sides: dict[str, int] = {}
    strides: Counter[str] = Counter()
    for label, side, stride in zip(labels, x.shape, x.strides, strict=True):
        if sides.setdefault(label, side) != side:
            raise ShapeError(f"the axes {label!r} of {describe(x)} differ in size")
        strides[label] += stride
    view = Tensor(x.storage, tuple(sides.values()), tuple(strides.values()), x.offset)
    return _Labelled(view, list(sides))


def _contracted(lowering: Lowering, a: _Labelled, b: _Labelled, kept: set[str]) -> _Labelled:
    a, b = a.summed(lowering, kept | {*b.labels}), b.summed(lowering, kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    rows, columns = ([n for n in x.labels if n not in batch + inner] for x in (a, b))
    left, right = a.arranged(batch + rows + inner), b.arranged(batch + columns + inner)
    depth = broadcast_shapes(*(x.shape[x.rank - len(inner) :] for x in (left, right)))

    def matrices(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        leading, own = x.shape[: len(batch)], x.shape[len(batch) : x.rank - len(inner)]
        x = x.broadcast((*leading, *own, *depth))
        return lowering.reshape(x, (*leading, math.prod(own), math.prod(depth))), own

    (left, height), (right, width) = matrices(left), matrices(right)
    product = multiply(lowering, left, right.moved(-1, -2))
    return _Labelled(product.viewed((*product.shape[:-2], *height, *width)), batch + rows + columns)


@layer
class Einsum(Layer):
    equation: str

    def lower(self, lowering: Lowering, first: Tensor, *others: Tensor) -> Tensor:
        given, arrow, result = self.equation.replace(" ", "").partition("->")
        terms, tensors = given.split(","), (first, *others)
        problem = ShapeError(f"{self.equation!r} does not suit {', '.join(map(describe, tensors))}")
        if len(terms) != len(tensors) or not all(map(_TERM.fullmatch, [*terms, result])):
            raise problem
        hidden = [
            x.rank - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=True)
        ]
        labels = list(map(_labels, terms, hidden))
        counts = Counter(label for own in labels for label in own)
        once = sorted(label for label, n in counts.items() if n == 1 and label.isalpha())
        wanted = _labels(result if arrow else "..." + "".join(once), max(hidden))
        if [len(own) for own in labels] != [x.rank for x in tensors]:
            raise problem
        if len(set(wanted) & set(counts)) != len(wanted):
            raise problem
        total, *rest = map(_diagonal, tensors, labels)
        for index, operand in enumerate(rest):
            later = {label for other in rest[index + 1 :] for label in other.labels}
            total = _contracted(lowering, total, operand, later | set(wanted))
        return total.summed(lowering, set(wanted)).arranged(wanted)
