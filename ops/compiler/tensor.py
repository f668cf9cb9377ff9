"""Descriptions of tensors: strided views of storage that is not allocated yet.

A plan makes thousands of these. So the classes are not frozen, which would make them three times
as slow to build, though nothing may change them. And a model repeats a few shapes in all its
layers, so the arithmetic on shapes is done by pure functions that remember their results.
While a plan is being recorded, any size may be an open `Size` in place of an `int`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edgepool.ops.compiler.replay.tape import memoised as memoised
from edgepool.ops.compiler.replay.tape import opaque, pinned
from edgepool.ops.errors import ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1
FLOAT16: DType = np.dtype(np.float16)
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


@dataclass(eq=False, slots=True, weakref_slot=True)
class Storage:
    """A flat run of elements, known by identity. `constant` holds them if they are known."""

    dtype: DType
    size: int
    constant: Array | None = None
    reads: int = field(default=0, init=False, repr=False)
    """Counts the calls of `values`, by which a caller can tell that some code made none."""

    def values(self) -> Array:
        """The elements of a constant, for code whose outcome depends on them."""
        assert self.constant is not None
        self.reads += 1
        return pinned(self.constant)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def whole(self) -> Tensor:
        """All the elements, as a vector."""
        return Tensor(self, (self.size,), (1,))


@dataclass(slots=True)
class Tensor:
    """A view of a storage. Strides and offset count elements; strides may be zero or negative."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    def __hash__(self) -> int:
        """Leaves out whatever may be an open size, which hashing would pin."""
        return hash((self.storage, type(self.offset) is int and self.offset))

    @classmethod
    def new(cls, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        """A dense tensor on a storage of its own. An empty one is a constant."""
        size, strides = _dense(shape := tuple(shape))
        storage = Storage(np.dtype(dtype), size, None if size else np.empty(0, dtype))
        return cls(storage, shape, strides)

    @staticmethod
    @opaque
    def of(value: Array | float | Sequence[Any], dtype: DTypeLike | None = None) -> Tensor:
        """A constant. It shares the memory of an array that is already dense."""
        array = np.asarray(value, dtype, order="C")
        storage = Storage(array.dtype, array.size, array.reshape(-1))
        return Tensor(storage, array.shape, dense_strides(array.shape))

    @staticmethod
    @opaque
    @functools.lru_cache(maxsize=256)
    def neutral(value: int, dtype: DType, length: int) -> Tensor:
        """A vector of zeros or of ones. All plans share it, and so share its packed form."""
        return Tensor.of(np.full(length, value, dtype))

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
        return not self.offset and _dense_size(self.shape, self.strides) == self.storage.size

    @property
    def scalar(self) -> float | None:
        """The value of a constant that repeats one element, else None."""
        if self.storage.constant is None or not _repeats(self.shape, self.strides):
            return None
        value: float = self.storage.values()[self.offset].item()
        return value

    @property
    def array(self) -> Array:
        """The values of a constant."""
        return self.over(self.storage.values())

    @opaque
    def listed(self) -> tuple[Any, ...]:
        """The values of a short constant, as Python's numbers."""
        return tuple(self.array.ravel().tolist())

    @opaque
    def is_zero(self) -> bool:
        """Whether all values of a constant are."""
        return not self.array.any()

    @property
    def memory_order(self) -> Shape:
        """The axes from the slowest in memory to the fastest."""
        return memory_order(self.shape, self.strides)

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
        shape, strides = _permuted(self.shape, self.strides, tuple(order))
        return Tensor(self.storage, shape, strides, self.offset)

    def unpermuted(self, order: Sequence[int]) -> Tensor:
        """Undoes `permuted(order)`."""
        return self.permuted(_inverse(tuple(order)))

    def moved(self, source: int, target: int) -> Tensor:
        """With the axis `source` in the place `target`."""
        return self.permuted(_moving(len(self.shape), source, target))

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        strides = _broadcast(self.shape, self.strides, shape := tuple(shape))
        if 0 in shape:
            return Tensor.new(self.dtype, shape)
        return Tensor(self.storage, shape, strides, self.offset)

    def sliced(self, axis: int, indices: range) -> Tensor:
        """The given indices along one axis. The caller keeps them in bounds."""
        return self.part(axis, indices.start, len(indices), indices.step)

    def part(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """`sliced` without a `range`, which would pin an open size."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        if not count:
            return Tensor.new(self.dtype, shape)
        strides[axis] *= step if step != 1 and count > 1 else 1
        offset = self.offset + start * self.strides[axis]
        return Tensor(self.storage, tuple(shape), tuple(strides), offset)

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if no strides can express it."""
        if 0 in self.shape:
            return Tensor.new(self.dtype, shape)
        strides = _reshaped(self.shape, self.strides, shape := tuple(shape), self.is_dense)
        return None if strides is None else Tensor(self.storage, shape, strides, self.offset)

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
    return operator.index(axis) % rank


@memoised
def dense_strides(shape: Shape) -> Shape:
    return tuple(itertools.accumulate(shape[::-1], operator.mul, initial=1))[-2::-1]


@memoised
def _dense(shape: Shape) -> tuple[int, Shape]:
    return checked_size(shape), dense_strides(shape)


@memoised
def _dense_size(shape: Shape, strides: Shape) -> int | None:
    """The size of a view in row-major order, and None for any other."""
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return math.prod(shape) if all(n == 1 or own == dense for n, own, dense in axes) else None


@memoised
def _repeats(shape: Shape, strides: Shape) -> bool:
    return 0 not in shape and all(n == 1 or not s for n, s in zip(shape, strides, strict=True))


@memoised
def memory_order(shape: Shape, strides: Shape) -> Shape:
    return tuple(sorted(range(len(shape)), key=lambda i: (-abs(strides[i]), -shape[i])))


@memoised
def _permuted(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, Shape]:
    return tuple([shape[i] for i in order]), tuple([strides[i] for i in order])


@memoised
def _inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@memoised
def _moving(rank: int, source: int, target: int) -> Shape:
    order = list(range(rank))
    order.insert(checked_axis(target, rank), order.pop(checked_axis(source, rank)))
    return tuple(order)


@memoised
def _broadcast(shape: Shape, strides: Shape, wanted: Shape) -> Shape:
    extra = len(wanted) - len(shape)
    axes = list(zip(shape, wanted[extra:], strides, strict=False))
    if extra < 0 or any(n not in (1, m) for n, m, _ in axes):
        raise ShapeError(f"the shape {list(shape)} does not broadcast to {list(wanted)}")
    checked_size(wanted)
    return (0,) * extra + tuple([stride if n == m else 0 for n, m, stride in axes])


@memoised
def _reshaped(shape: Shape, strides: Shape, wanted: Shape, is_dense: bool) -> Shape | None:
    if is_dense:
        return dense_strides(wanted)
    sides, (steps,) = coalesce(shape, (strides,))
    runs = list(zip(sides, steps, strict=True))
    found: list[int] = []
    left, step = runs.pop()
    for side in reversed(wanted):
        if left == 1 and side > 1:
            left, step = runs.pop()
        if left % side:
            return None
        found.append(step)
        left, step = left // side, step * side
    return tuple(reversed(found))


@memoised
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank, sides = max(map(len, shapes)), []
    for own in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        sides.append(side := next((n for n in own if n != 1), 1))
        if side < 0 or any(n not in (side, 1) for n in own):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ShapeError(f"the shapes {listed} do not broadcast together")
    return tuple(sides)


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """The fewest axes, at least one, that walk several views of one shape in the same order."""
    sides: list[int] = []
    steps: list[tuple[int, ...]] = []
    for axis, side in enumerate(shape):
        step = tuple([view[axis] for view in strides])
        if side == 1:
            continue
        if sides and steps[-1] == tuple([stride * side for stride in step]):
            side *= sides.pop()
            steps.pop()
        sides.append(side)
        steps.append(step)
    if not sides:
        return (1,), [(1,)] * len(strides)
    return tuple(sides), list(zip(*steps, strict=True))


@memoised
def type_name(dtype: DType) -> str:
    """NumPy takes microseconds to work out a type's name."""
    return dtype.name


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
