"""Layers that take a part of a tensor, as a view."""

import itertools

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Tensor, checked_axis
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer
from edgepool.ops.layers.reductions import without
from edgepool.ops.layers.shapes import listed_sides


@layer
class Slice(Layer):
    """Bounds count from the end if negative, and are clamped to the axis."""

    def lower(
        self,
        lowering: Lowering,
        x: Tensor,
        starts: Tensor,
        ends: Tensor,
        axes: Tensor | None = None,
        steps: Tensor | None = None,
    ) -> Tensor:
        firsts, lasts = lowering.integers(starts), lowering.integers(ends)
        chosen = list(range(len(firsts))) if axes is None else lowering.integers(axes)
        strides = [1] * len(firsts) if steps is None else lowering.integers(steps)
        if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
            raise ShapeError("starts, ends, axes and steps must be equally long, with no step of 0")
        for axis, first, last, step in zip(
            map(x.axis, chosen), firsts, lasts, strides, strict=True
        ):
            side, back = x.shape[axis], step < 0
            first = min(max(first + side * (first < 0), 0), side - back)
            last = min(max(last + side * (last < 0), -back), side - back)
            x = x.part(axis, first, max(-((first - last) // step), 0), step)
        return x


@layer
class StridedSlice(Layer):
    """Python's indexing. Each mask has a bit for each index, which makes it open at its start or
    its end, an ellipsis, a new axis or a single entry. With `lengths`, ends count from starts."""

    open_starts: int = 0
    open_ends: int = 0
    ellipsis: int = 0
    new_axes: int = 0
    entries: int = 0
    lengths: bool = False

    def lower(
        self, lowering: Lowering, x: Tensor, starts: Tensor, ends: Tensor, steps: Tensor
    ) -> Tensor:
        firsts, lasts, strides = (
            listed_sides(lowering, bounds) for bounds in (starts, ends, steps)
        )
        if not len(firsts) == len(lasts) == len(strides) or 0 in strides:
            raise ShapeError("starts, ends and steps must be equally long, with no step of 0")
        axis = 0
        for index, (first, last, step) in enumerate(zip(firsts, lasts, strides, strict=True)):
            bit = 1 << index
            if self.ellipsis & bit:
                later = range(index + 1, len(firsts))
                axis = max(axis, x.rank - sum(not self.new_axes >> i & 1 for i in later))
                continue
            if self.new_axes & bit:
                x, axis = x.viewed((*x.shape[:axis], 1, *x.shape[axis:])), axis + 1
                continue
            whole = range(x.shape[x.axis(axis)])
            start = None if self.open_starts & bit else first
            if self.entries & bit:
                place = checked_axis(start or 0, len(whole))
                x = without(x.sliced(axis, whole[place : place + 1]), [axis])
            else:
                end = None if self.open_ends & bit else last + first * self.lengths
                x, axis = x.sliced(axis, whole[start:end:step]), axis + 1
        return x


@layer
class Crop(Layer):
    """`sizes` elements of each axis from `starts`. A size of -1 takes the rest."""

    def lower(self, lowering: Lowering, x: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
        firsts, lengths = lowering.integers(starts), lowering.integers(sizes)
        if not len(firsts) == len(lengths) == x.rank:
            raise ShapeError(f"it needs a start and a size for each of {x.rank} axes")
        for axis, (first, length, side) in enumerate(zip(firsts, lengths, x.shape, strict=True)):
            end = side if length == -1 else first + length
            if not 0 <= first <= end <= side:
                raise ShapeError(f"{first} to {end} is not within a side of {side}")
            x = x.part(axis, first, end - first)
        return x


@layer
class Reverse(Layer):
    def lower(self, lowering: Lowering, x: Tensor, axes: Tensor) -> Tensor:
        for axis in map(x.axis, lowering.integers(axes)):
            x = x.sliced(axis, range(x.shape[axis])[::-1])
        return x


@layer
class Split(Layer):
    """Splits into `count` outputs, of the given sizes or equal with the last one shorter.

    One size may be -1, and takes what is left.
    """

    count: int
    axis: int = 0

    def lower(
        self, lowering: Lowering, x: Tensor, sizes: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        axis = x.axis(self.axis)
        side, each = x.shape[axis], -(-x.shape[axis] // max(self.count, 1))
        equal = [max(min(each, side - i * each), 0) for i in range(self.count)]
        lengths = equal if sizes is None else lowering.integers(sizes)
        if lengths.count(-1) == 1:
            lengths[lengths.index(-1)] = side - sum(lengths) - 1
        if len(lengths) != self.count or sum(lengths) != side or min(lengths, default=-1) < 0:
            raise ShapeError(f"a side of {side} does not split into {self.count} as {lengths}")
        ends = itertools.accumulate(lengths)
        return tuple(x.part(axis, end - n, n) for n, end in zip(lengths, ends, strict=True))


@layer
class Piece(Layer):
    """One piece of a split by the given sizes, by one size, or into single entries."""

    axis: int = 0
    keepdims: bool = True

    def lower(
        self, lowering: Lowering, x: Tensor, position: Tensor, sizes: Tensor | None = None
    ) -> Tensor:
        axis, lengths = x.axis(self.axis), [1] if sizes is None else lowering.integers(sizes)
        side, is_listed = x.shape[axis], sizes is not None and sizes.rank > 0
        if min(lengths, default=-1) < 1 - is_listed or (is_listed and sum(lengths) != side):
            raise ShapeError(f"a side of {side} does not split as {lengths}")
        count = len(lengths) if is_listed else -(-side // lengths[0])
        if not -count <= (index := lowering.integer(position)) < count:
            raise ShapeError(f"there is no piece {index} of {count}")
        index %= count
        start = sum(lengths[:index]) if is_listed else index * lengths[0]
        piece = x.sliced(axis, range(side)[start:][: lengths[index * is_listed]])
        return piece if self.keepdims or sizes else without(piece, [axis])
