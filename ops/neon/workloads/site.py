"""What a primitive's function works with, to turn a step into calls."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from edgepool.ops.backend import ALIGNMENT, Backend, Packed
from edgepool.ops.errors import RowError
from edgepool.ops.host import aligned_bytes
from edgepool.ops.neon.arguments import Geometry
from edgepool.ops.neon.calls import Call
from edgepool.ops.neon.memory import OUTPUT, SCRATCH, Bytes, Longs, Pointer
from edgepool.ops.primitives import Step, Window
from edgepool.ops.tensor import Array, Shape, Tensor

T = TypeVar("T")
P = TypeVar("P", bound=Pointer)

_UNCACHED_BYTES = 2**24
_PARTS_PER_THREAD = 4
_LEAST_SHARED_WORK = 2**14
"""Fewer elements than this are done sooner than a second core can fetch them."""


class Site:
    def __init__(
        self, backend: Backend, step: Step, threads: int, run: Callable[[Call], None]
    ) -> None:
        self.step = step
        self.threads = threads
        self.run_now = run
        self.shared_bytes = 0
        self.held: list[Packed[Any]] = []
        self.flag = np.zeros(1, np.int64)
        self.error: RowError | None = None
        self._backend = backend

    @property
    def outgrows_caches(self) -> bool:
        """Whether the output is so large that its next reader will find none of it cached."""
        return self.step.output.storage.nbytes >= _UNCACHED_BYTES

    def input(self, index: int, pointer: type[P] = Bytes) -> P:  # type: ignore[assignment]
        """The first element of an input."""
        tensor = self.step.inputs[index]
        base = index if tensor.storage.constant is None else tensor.storage.constant
        return pointer(base, tensor.offset * tensor.dtype.itemsize)

    def output(self, pointer: type[P] = Bytes) -> P:  # type: ignore[assignment]
        return pointer(OUTPUT)

    def residual(self, index: int, pointer: type[P] = Bytes) -> tuple[bool, P]:  # type: ignore[assignment]
        """Whether there is an input to add, and where."""
        present = len(self.step.inputs) > index
        return present, self.input(index, pointer) if present else self.output(pointer)

    def shared(self, nbytes: int, pointer: type[P] = Bytes) -> P:  # type: ignore[assignment]
        """Scratch memory that all threads see, and that lasts from one call to the next."""
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + aligned(nbytes)
        return pointer(SCRATCH, start)

    def packed(self, tensor: Tensor, form: Hashable, pack: Callable[[Array], T]) -> T:
        self.held.append(self._backend.packed(tensor, form, pack))
        value: T = self.held[-1].value
        return value

    def fault(self, error: RowError) -> Longs:
        """A flag that a kernel sets to have this error raised."""
        self.error = error
        return Longs(self.flag)

    def per_part(self, items: int, elements_each: int) -> int:
        """How many items make a part, so that threads have several each."""
        if self.threads == 1:
            return items
        even = ceil_div(items, _PARTS_PER_THREAD * self.threads)
        return min(items, max(even, ceil_div(_LEAST_SHARED_WORK, max(elements_each, 1))))


def ceil_div(total: int, each: int) -> int:
    return -(-total // each)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def evened(total: int, most: int, multiple: int = 1) -> int:
    """A block size near `most` that leaves no small last block."""
    return min(round_up(ceil_div(total, ceil_div(total, max(most, 1))), multiple), total)


def filled(length: int, value: float = 0, dtype: Any = np.float32) -> Array:
    """An array that starts on a cache line."""
    array = aligned_bytes(length * np.dtype(dtype).itemsize).view(dtype)
    array[:] = value
    return array


def longs(values: Any) -> Longs:
    return Longs(np.ascontiguousarray(values, np.int64))


def offsets(shape: Shape, *strides: Shape) -> Longs:
    """For each index of `shape`, its offset under each set of strides."""
    indices = np.indices(shape).reshape(len(shape), -1 if shape else 1)
    return longs(indices.T @ np.array(strides, np.int64).reshape(len(strides), len(shape)).T)


def byte_strides(tensor: Tensor) -> Shape:
    return tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)


def geometry(x: Shape, y: Shape, window: Window) -> Geometry:
    return Geometry(
        *x[1:], *y[1:3], *window.kernel, *window.strides, *window.dilations, *window.before
    )
