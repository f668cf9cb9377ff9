"""Descriptions of tensors: strided views of storage that is not allocated yet."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgepool.ops.errors import ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1
FLOAT32: DType = np.dtype(np.float32)


class TensorInfo(NamedTuple):
    """A type and a shape."""

    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> TensorInfo:
        return cls(array.dtype, array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """A flat run of elements, known by identity. `constant` holds them if they are known."""

    dtype: DType
    size: int
    constant: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Tensor:
    """A view of a storage. Strides and offset count elements; strides may be zero or negative."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        """A dense tensor on a storage of its own. An empty one is a constant."""
        size = checked_size(shape)
        storage = Storage(np.dtype(dtype), size, None if size else np.empty(0, dtype))
        return cls(storage, tuple(shape), dense_strides(shape))

    @classmethod
    def of(cls, value: Array | float | Sequence[Any], dtype: DTypeLike | None = None) -> Tensor:
        """A constant. It shares the memory of an array that is already dense."""
        array = np.asarray(value, dtype, order="C")
        storage = Storage(array.dtype, array.size, array.reshape(-1))
        return cls(storage, array.shape, dense_strides(array.shape))

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.dtype, self.shape)

    @property
    def is_constant(self) -> bool:
        return self.storage.constant is not None

    @property
    def is_dense(self) -> bool:
        """Whether the view is the whole of its storage, in row-major order."""
        expected = 1
        for side, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if side != 1 and stride != expected:
                return False
            expected *= side
        return expected == self.storage.size and self.offset == 0

    @property
    def scalar(self) -> float | None:
        """The value of a constant that repeats one element, else None."""
        repeats = all(n == 1 or s == 0 for n, s in zip(self.shape, self.strides, strict=True))
        if self.storage.constant is None or not repeats or not self.size:
            return None
        value: float = self.storage.constant[self.offset].item()
        return value

    @property
    def array(self) -> Array:
        """The values of a constant."""
        assert self.storage.constant is not None
        return self.over(self.storage.constant)

    @property
    def memory_order(self) -> Shape:
        """The axes from the slowest in memory to the fastest."""
        return tuple(
            sorted(range(self.rank), key=lambda i: (-abs(self.strides[i]), -self.shape[i]))
        )

    def over(self, flat: Array) -> Array:
        """This view of the given elements."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        item = self.dtype.itemsize
        strides = [stride * item for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, flat, self.offset * item, strides)

    def axis(self, axis: int) -> int:
        """Checks an axis, which may count from the end."""
        return checked_axis(axis, self.rank)

    def permuted(self, order: Sequence[int]) -> Tensor:
        shape = tuple(self.shape[i] for i in order)
        return Tensor(self.storage, shape, tuple(self.strides[i] for i in order), self.offset)

    def unpermuted(self, order: Sequence[int]) -> Tensor:
        """Undoes `permuted(order)`."""
        return self.permuted(sorted(range(self.rank), key=order.__getitem__))

    def moved(self, source: int, target: int) -> Tensor:
        """With the axis `source` in the place `target`."""
        order = [i for i in range(self.rank) if i != self.axis(source)]
        order.insert(self.axis(target), self.axis(source))
        return self.permuted(order)

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        extra = len(shape) - self.rank
        if extra < 0 or any(
            n not in (1, m) for n, m in zip(self.shape, shape[extra:], strict=True)
        ):
            raise ShapeError(f"the shape {list(self.shape)} does not broadcast to {list(shape)}")
        if not checked_size(shape):
            return Tensor.new(self.dtype, shape)
        kept = zip(self.shape, shape[extra:], self.strides, strict=True)
        strides = (0,) * extra + tuple(stride if n == m else 0 for n, m, stride in kept)
        return Tensor(self.storage, tuple(shape), strides, self.offset)

    def sliced(self, axis: int, indices: range) -> Tensor:
        """The given indices along one axis. The caller keeps them in bounds."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(indices)
        if not indices:
            return Tensor.new(self.dtype, shape)
        strides[axis] *= indices.step if len(indices) > 1 else 1
        offset = self.offset + indices.start * self.strides[axis]
        return Tensor(self.storage, tuple(shape), tuple(strides), offset)

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if no strides can express it."""
        if not self.size:
            return Tensor.new(self.dtype, shape)
        if self.is_dense:
            return Tensor(self.storage, tuple(shape), dense_strides(shape))
        sides, (steps,) = coalesce(self.shape, [self.strides])
        runs = list(zip(sides, steps, strict=True))
        strides: list[int] = []
        left, step = runs.pop()
        for side in reversed(shape):
            if left == 1 and side > 1:
                left, step = runs.pop()
            if left % side:
                return None
            strides.append(step)
            left, step = left // side, step * side
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def viewed(self, shape: Sequence[int]) -> Tensor:
        """`reshaped`, where the caller knows that it needs no copy."""
        view = self.reshaped(shape)
        assert view is not None, (self, shape)
        return view


def checked_size(shape: Sequence[int]) -> int:
    size = math.prod(shape)
    if size > MAX_ELEMENTS or any(not 0 <= side <= MAX_ELEMENTS for side in shape):
        raise ShapeError(f"the shape {list(shape)} is not within 0 to {MAX_ELEMENTS:,} elements")
    return size


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"a tensor with {rank} axes has no axis {axis}")
    return axis % rank


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(itertools.accumulate(shape[::-1], operator.mul, initial=1))[-2::-1]


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"the shapes {listed} do not broadcast together") from None


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """The fewest axes, at least one, that walk several views of one shape in the same order."""
    sides: list[int] = []
    steps: list[tuple[int, ...]] = []
    for axis, side in enumerate(shape):
        step = tuple(view[axis] for view in strides)
        if side == 1:
            continue
        if sides and steps[-1] == tuple(stride * side for stride in step):
            side *= sides.pop()
            steps.pop()
        sides.append(side)
        steps.append(step)
    if not sides:
        return (1,), [(1,)] * len(strides)
    return tuple(sides), list(zip(*steps, strict=True))


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
