"""What models of tables need beyond arithmetic: trees, categories and an SVM's probabilities."""

from typing import Literal

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import Array, Tensor
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions, require_floats
from edgepool.ops.layers.indexing import take
from edgepool.ops.layers.reductions import ArgMinMax, Reduce

_MAX_TREE_ENTRIES = 2**26
"""Kernels hold the offsets of nodes and of features in 32 bits."""

_MAX_KEY_SPAN = 2**20
_COUPLING_SWEEPS = 8


def _within(values: Array, low: Array | int, high: int) -> bool:
    return bool(((low <= values) & (values < high)).all())


@layer
class Trees(Layer):
    """The `Trees` primitive, whose indices are all checked here.

    With `negates`, feature `-1 - i` is minus feature `i`. A NaN fails every test, so a test of the
    negated feature, with its children swapped, sends a missing value the other way.
    """

    outputs: int
    function: Literal["Sum", "Max"] = "Sum"
    negates: bool = False

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        branches: Tensor,
        thresholds: Tensor,
        roots: Tensor,
        values: Tensor,
        targets: Tensor,
    ) -> Tensor:
        tables = branches, thresholds, roots, values, targets
        if not all(table.is_constant for table in tables) or x.rank != 2 or not x.shape[1]:
            raise ShapeError(f"it takes rows of features and constant trees, not {describe(x)}")
        require_floats(x, thresholds, values)
        count, leaves, features = thresholds.size, targets.size, x.shape[1]
        if max(count + leaves, features) > _MAX_TREE_ENTRIES:
            raise ShapeError(f"it has over {_MAX_TREE_ENTRIES:,} nodes or features")
        if not (
            (branches.shape, values.shape[:-1]) == ((count, 3), (leaves,))
            and (roots.size and values.size)
            and all(table.dtype == np.int32 for table in (branches, roots, targets))
            and all(table.rank == 1 for table in (thresholds, roots, targets))
            and _within(branches.array[:, 1:], np.arange(1, count + 1)[:, None], count + leaves)
            and _within(roots.array, 0, count + leaves)
            and _within(targets.array, 0, self.outputs - values.shape[1] + 1)
        ):
            raise ShapeError("its trees have a loop, or name a node or a target that is not there")
        if not _within(branches.array[:, 0], -features * self.negates, features):
            raise ShapeError(f"its trees read more than the {features} features of {describe(x)}")
        if self.negates:
            backwards = x.sliced(1, range(features)[::-1])
            x = lowering.concatenate([x, lowering.apply("Neg", backwards)], 1)
        inputs = [lowering.dense(operand) for operand in (x, *tables)]
        return lowering.emit(primitives.Trees(self.function), inputs, (x.shape[0], self.outputs))


@layer
class Lookup(Layer):
    """The place of the first key that equals each element, or the number of keys if none does.

    Elements are first converted to the keys' type. A NaN equals a NaN.
    """

    def lower(self, lowering: Lowering, x: Tensor, keys: Tensor) -> Tensor:
        known, apply = lowering.values(keys), lowering.apply
        if known.ndim != 1 or not known.size:
            raise ShapeError(f"the keys must be a list, not {describe(keys)}")
        x = lowering.cast(x, known.dtype)
        if known.dtype == np.int64 and -_MAX_KEY_SPAN < known.min() <= known.max() < _MAX_KEY_SPAN:
            low, high = int(known.min()) - 1, int(known.max()) + 1
            table = np.full(high - low + 1, len(known))
            np.minimum.at(table, known - low, np.arange(len(known)))
            inside = apply("Minimum", apply("Maximum", x, low), high)
            return take(lowering, Tensor.of(table), apply("Sub", inside, low), 0)
        x = x.viewed((*x.shape, 1))
        hits = apply("Equal", x, keys)
        if (gaps := np.isnan(known)).any():
            hits = apply("Where", Tensor.of(gaps), apply("Not", apply("Equal", x, x)), hits)
        otherwise = Tensor.of(True).broadcast(x.shape)
        hits = lowering.cast(lowering.concatenate([hits, otherwise], x.rank - 1), np.uint8)
        return ArgMinMax("Max", dtype="int64").lower(lowering, hits)


@layer
class PairwiseCoupling(Layer):
    """Class probabilities [rows, classes] from those of each pair's first class, as in LIBSVM.

    It minimises `p Q p` one class at a time. A row stops changing once it meets LIBSVM's test,
    which takes up to five sweeps.
    """

    classes: int

    def lower(self, lowering: Lowering, pairs: Tensor) -> Tensor:
        k, apply = self.classes, lowering.apply
        if k < 2 or pairs.rank != 2 or pairs.shape[1] != k * (k - 1) // 2:
            raise ShapeError(f"{describe(pairs)} is not one value for each pair of {k} classes")

        def total(x: Tensor, axis: int) -> Tensor:
            return Reduce("Sum", (axis,), True).lower(lowering, x)

        def gradient(p: Tensor) -> Tensor:
            """`p Q p - Q p`, as [rows, classes, 1]."""
            qp = total(apply("Mul", q, p.moved(1, 2)), 2)
            return apply("Sub", total(apply("Mul", p, qp), 1), qp)

        places = np.zeros_like(positions(k * k)).reshape(k, k)
        upper, unit = np.triu_indices(k, 1), np.eye(k, dtype=pairs.dtype)
        places[upper] = places.T[upper] = np.arange(pairs.shape[1])
        wins = take(lowering, pairs, Tensor.of(places), 1)
        wins = apply("Where", Tensor.of(np.tri(k, dtype=bool)), apply("Sub", 1, wins), wins)
        losses = apply("Mul", apply("Sub", 1, wins), Tensor.of(1 - unit))
        diagonal = total(apply("Square", losses), 2)
        q = apply("Sub", apply("Mul", diagonal, Tensor.of(unit)), apply("Mul", wins, losses))
        p = Tensor.of(1 / k, pairs.dtype).broadcast(diagonal.shape)
        for _ in range(_COUPLING_SWEEPS):
            error = Reduce("Max", (1,), True).lower(lowering, apply("Abs", gradient(p)))
            moved = p
            for own in unit:
                step = apply(
                    "Mul", apply("Div", gradient(moved), diagonal), Tensor.of(own[:, None])
                )
                moved = apply("Div", apply("Add", moved, step), apply("Add", total(step, 1), 1))
            p = apply("Where", apply("Less", error, 0.005 / k), p, moved)
        return lowering.reshape(p, (pairs.shape[0], k))
