"""Layers that read or write the places that indices name."""

import math
from typing import Literal, TypeAlias

import numpy as np

from edgepool.ops.compiler import primitives
from edgepool.ops.compiler.lowering import Lowering, describe
from edgepool.ops.compiler.tensor import MAX_ELEMENTS, Shape, Tensor, checked_axis, dense_strides
from edgepool.ops.errors import ShapeError
from edgepool.ops.layers.base import Layer, layer, positions
from edgepool.ops.layers.reductions import without

Combination: TypeAlias = Literal["Replace", "Add", "Mul", "Maximum", "Minimum"]


def take(lowering: Lowering, data: Tensor, indices: Tensor, axis: int, shared: int = 0) -> Tensor:
    """As `numpy.take`, once for each entry of the first `shared` axes of both inputs."""
    if indices.dtype.name not in ("int32", "int64"):
        raise ShapeError(f"indices must be int32 or int64, not {describe(indices)}")
    if not 0 <= shared <= min(axis, indices.rank) or data.shape[:shared] != indices.shape[:shared]:
        raise ShapeError(f"{describe(data)} and {describe(indices)} do not share {shared} axes")
    before, length, after = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
    batch, count = math.prod(before[:shared]), math.prod(indices.shape[shared:])
    outer, inner = math.prod(before[shared:]), math.prod(after)
    table = lowering.dense(data).viewed((batch, outer, length, inner))
    picks = lowering.dense(indices).viewed((batch, count))
    picked = lowering.emit(primitives.Gather(), [table, picks], (batch, outer, count, inner))
    return picked.viewed((*before, *indices.shape[shared:], *after))


def put(
    lowering: Lowering, data: Tensor, indices: Tensor, updates: Tensor, function: Combination
) -> Tensor:
    """The `Scatter` primitive, on operands that have its shapes."""
    if updates.dtype != data.dtype or indices.dtype.name not in ("int32", "int64"):
        raise ShapeError(f"{describe(indices)} cannot put {describe(updates)} in {describe(data)}")
    if not updates.size:
        return data
    inputs = [lowering.dense(x) for x in (data, indices, updates)]
    return lowering.emit(primitives.Scatter(function), inputs, data.shape)


def entry(x: Tensor, axis: int, index: int) -> Tensor:
    """One entry along an axis, without that axis."""
    axis = x.axis(axis)
    return without(x.part(axis, index, 1), [axis])


def _flat_index(lowering: Lowering, tuples: Tensor, sides: Shape) -> Tensor:
    """The flat index of each tuple. One that is outside any axis gets an index out of range."""
    if tuples.dtype.kind != "i" or len(sides) != tuples.shape[-1]:
        raise ShapeError(f"{describe(tuples)} are no indices into the axes {list(sides)}")
    if len(sides) == 1:
        return entry(tuples, -1, 0)
    if not sides:
        return Tensor.of(0, tuples.dtype).broadcast(tuples.shape[:-1])
    apply, size = lowering.apply, math.prod(sides)
    tuples = lowering.cast(tuples, np.int64) if size * len(sides) > MAX_ELEMENTS else tuples
    ends, strides = (Tensor.of(sizes, tuples.dtype) for sizes in (sides, dense_strides(sides)))
    index = apply("Where", apply("Less", tuples, 0), apply("Add", tuples, ends), tuples)
    within = apply("And", apply("GreaterOrEqual", index, 0), apply("Less", index, ends))
    terms = apply("Where", within, apply("Mul", index, strides), size)
    flat = entry(terms, -1, 0)
    for axis in range(1, len(sides)):
        flat = apply("Add", flat, entry(terms, -1, axis))
    return flat


def _cut_to(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`data`, cut to the length of `indices` on every axis but `axis`."""
    if data.rank != indices.rank:
        raise ShapeError(f"{describe(data)} and {describe(indices)} differ in rank")
    for other, side in enumerate(indices.shape):
        if other != axis and side > data.shape[other]:
            raise ShapeError(f"{describe(indices)} exceeds {describe(data)} on axis {other}")
        data = data if other == axis else data.part(other, 0, side)
    return data


@layer
class Gather(Layer):
    """As `numpy.take` along an axis. The first `shared` axes of both inputs go together."""

    axis: int = 0
    shared: int = 0

    def lower(self, lowering: Lowering, data: Tensor, indices: Tensor) -> Tensor:
        axis = data.axis(self.axis)
        length = data.shape[axis]
        is_number = indices.is_constant and not indices.rank and indices.dtype.kind == "i"
        if is_number and -length <= (index := lowering.integer(indices)) < length:
            return entry(data, axis, index + length * (index < 0))
        shared = self.shared + indices.rank * (self.shared < 0)
        return take(lowering, data, indices, axis, shared)


@layer
class GatherElements(Layer):
    """As `numpy.take_along_axis`."""

    axis: int = 0

    def lower(self, lowering: Lowering, data: Tensor, indices: Tensor) -> Tensor:
        axis, last = data.axis(self.axis), data.rank - 1
        data = _cut_to(data, indices, axis).moved(axis, last)
        return take(lowering, data, indices.moved(axis, last), last, last).moved(last, axis)


@layer
class GatherNd(Layer):
    """The last axis of the indices names a place in the axes after the first `shared`."""

    shared: int = 0

    def lower(self, lowering: Lowering, data: Tensor, indices: Tensor) -> Tensor:
        start = self.shared
        end = start + indices.shape[indices.axis(-1)]
        sides = data.shape[start:end]
        flat = _flat_index(lowering, indices, sides)
        data = lowering.reshape(data, (*data.shape[:start], math.prod(sides), *data.shape[end:]))
        return take(lowering, data, flat, data.axis(start), start)


@layer
class ScatterElements(Layer):
    """As `numpy.put_along_axis`, on a copy."""

    axis: int = 0
    function: Combination = "Replace"

    def lower(self, lowering: Lowering, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        axis = data.axis(self.axis)
        if updates.shape != indices.shape:
            raise ShapeError(f"{describe(updates)} and {describe(indices)} differ in shape")
        _cut_to(data, indices, axis)
        grids = [
            lowering.cast(indices, np.int64)
            if other == axis
            else Tensor.of(positions(side).reshape(side, *[1] * (data.rank - other - 1)))
            for other, side in enumerate(indices.shape)
        ]
        columns = [grid.broadcast(indices.shape).viewed((*indices.shape, 1)) for grid in grids]
        tuples = lowering.concatenate(columns, data.rank)
        return ScatterNd(self.function).lower(lowering, data, tuples, updates)


@layer
class ScatterNd(Layer):
    """The counterpart of `GatherNd`, on a copy."""

    function: Combination = "Replace"

    def lower(self, lowering: Lowering, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        depth = indices.shape[indices.axis(-1)]
        flat = _flat_index(lowering, indices, data.shape[:depth])
        if updates.shape != flat.shape + data.shape[depth:]:
            raise ShapeError(f"{describe(updates)} do not suit the indices {describe(indices)}")
        inner = math.prod(data.shape[depth:])
        table = lowering.reshape(data, (1, math.prod(data.shape[:depth]), inner))
        updates = lowering.reshape(updates, (1, flat.size, inner))
        flat = lowering.reshape(flat, (1, flat.size))
        return lowering.reshape(put(lowering, table, flat, updates, self.function), data.shape)


@layer
class OneHot(Layer):
    """True where a new axis of `depth` meets the index. With `wraps`, -1 is the last place."""

    axis: int = -1
    wraps: bool = True

    def lower(self, lowering: Lowering, indices: Tensor, depth: Tensor) -> Tensor:
        places = positions(lowering.integer(depth))
        axis = checked_axis(self.axis, indices.rank + 1)
        indices = indices if indices.dtype == np.int32 else lowering.cast(indices, np.int64)
        indices = indices.viewed((*indices.shape, 1))
        hot = lowering.apply("Equal", indices, Tensor.of(places, indices.dtype))
        if self.wraps:
            from_end = Tensor.of(places - len(places), indices.dtype)
            hot = lowering.apply("Or", hot, lowering.apply("Equal", indices, from_end))
        return hot.moved(-1, axis)
