"""Einstein summation and Fourier transforms, as matrix products."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Array, Tensor, broadcast_shapes
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.products import multiply
from edgepool.ops.layers.reductions import collapse, without
from edgepool.ops.layers.windows import slide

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


@layer
class Fourier(Layer):
    """The discrete transform along an axis, of a signal cut or padded with zeros to `length`.

    The last axis has a real part, or a real and an imaginary one. `one_sided` gives half of the
    spectrum, or with `inverse` takes half and gives a real signal.
    """

    inverse: bool = False
    one_sided: bool = False

    def lower(
        self, lowering: Lowering, x: Tensor, along: Tensor, length: Tensor | None = None
    ) -> Tensor:
        require_floats(x)
        axis = x.axis(lowering.integer(along))
        side, parts = x.shape[axis], x.shape[-1]
        from_half = self.inverse and self.one_sided
        n = lowering.integer(length) if length else 2 * (side - 1) if from_half else side
        if parts not in (1, 2) or axis == x.rank - 1 or n < 1:
            raise ShapeError(f"{describe(x)} has no transform of length {n} along axis {axis}")
        side = min(side, n // 2 + 1 if from_half else n)
        basis = self._basis(side, n)[:, :parts]
        x = x.sliced(axis, range(side)).moved(axis, -2)
        rows = lowering.reshape(x, (math.prod(x.shape[:-2]), side * parts))
        matrix = Tensor.of(basis.reshape(side * parts, math.prod(basis.shape[2:])), x.dtype)
        y = multiply(lowering, rows, matrix)
        return y.viewed((*x.shape[:-2], *basis.shape[2:])).moved(-2, axis)

    def _basis(self, side: int, n: int) -> Array:
        """[inputs, their parts, outputs, their parts]."""
        outputs = n // 2 + 1 if self.one_sided and not self.inverse else n
        rows, columns = np.divmod(positions(side * outputs).reshape(side, outputs), outputs)
        turns = np.exp((2j if self.inverse else -2j) * np.pi * (rows * columns % n) / n)
        turns = np.stack([turns, turns * 1j], 1) / (n if self.inverse else 1)
        if self.inverse and self.one_sided:
            turns[1 : (n + 1) // 2] *= 2  # Each of these stands for its mirror image too.
            return np.expand_dims(turns.real, -1)
        return np.stack([turns.real, turns.imag], -1)


@layer
class Frames(Layer):
    """[batch, time, parts] as overlapping [batch, frames, length, parts]."""

    def lower(self, lowering: Lowering, x: Tensor, step: Tensor, length: Tensor) -> Tensor:
        kernel, stride = lowering.integer(length), lowering.integer(step)
        x = x.viewed((*x.shape, 1)) if x.rank == 2 else x
        (travel,) = slide((x.shape[x.axis(1)],), (kernel,), (stride,), (), ())
        return travel.taps(x, 1).moved(-1, 2)
