"""What the function for each primitive uses to turn an op into kernel calls."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from edgepool.ops import mapped
from edgepool.ops.compiler.primitives import IntegerConvolution, Op
from edgepool.ops.compiler.tensor import Array, Tensor
from edgepool.ops.errors import RowError
from edgepool.ops.neon.jit.arguments import Destination
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.memory import OUTPUT, SCRATCH, Bytes, Longs
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads.layout import aligned, ceil_div
from edgepool.ops.runtime.backend import Backend, Packed

_UNCACHED_BYTES = 2**24
_PARTS_PER_THREAD = 4
_LEAST_SHARED_WORK = 2**14
"""One core finishes fewer elements than this before a second could fetch its share."""


def residual_index(op: Op) -> int:
    """Where the inputs of a product have its residual, if they reach so far."""
    return 4 if isinstance(op.primitive, IntegerConvolution) else 3


class WorkloadBuilder:
    """Gives the addresses of an op's tensors, and collects its scratch and packed weights."""

    def __init__(self, backend: Backend, op: Op, threads: int, run: Callable[[Call], None]) -> None:
        self.op = op
        self.threads = threads
        self.frugal = backend.frugal
        self.run_now = run
        self.shared_bytes = 0
        self.held: list[Packed[Any]] = []
        self.packings: list[tuple[Tensor, Hashable, Callable[[Array], Array]]] = []
        """The arguments with which the backend made each of `held`."""

        self.faults: list[tuple[Array, RowError]] = []
        self._backend = backend

    @property
    def outgrows_caches(self) -> bool:
        """Whether the output is so large that its next reader will find none of it cached."""
        return self.op.output.storage.nbytes >= _UNCACHED_BYTES

    def input(self, index: int) -> Bytes:
        """The first element of an input."""
        tensor = self.op.inputs[index]
        base = index if tensor.storage.constant is None else tensor.storage.constant
        return Bytes(base, tensor.offset * tensor.dtype.itemsize)

    def output(self) -> Bytes:
        return Bytes(OUTPUT)

    def target(self, residual: int) -> Destination:
        """The op's output, to which the input at the index `residual` is added if there is one."""
        adds = residual < len(self.op.inputs)
        stride = self.op.output.shape[-1] * self.op.output.dtype.itemsize
        return Destination(
            adds, self.input(residual) if adds else self.output(), self.output(), stride
        )

    def shared(self, nbytes: int) -> Bytes:
        """Scratch memory that all threads see, and that lasts from one call to the next."""
        start, self.shared_bytes = self.shared_bytes, self.shared_bytes + aligned(nbytes)
        return Bytes(SCRATCH, start)

    def packed(self, tensor: Tensor, form: Hashable, pack: Callable[[Array], Array]) -> Array:
        """The bytes of `pack` of a constant. For a cached model they are kept on disk, and mapped.

        Besides the constant and the instruction set, `pack` may depend only on `repr(form)`.
        """

        def stored(values: Array) -> Array:
            return mapped.derived(values, f"{instruction_set().name} {form!r}", pack)

        self.held.append(packed := self._backend.packed(tensor, form, stored))
        self.packings.append((tensor, form, stored))
        return packed.value

    def dense(self, tensor: Tensor) -> Array:
        """A constant's bytes in row-major order."""
        return self.packed(tensor, "dense", np.ascontiguousarray)

    def fault(self, error: RowError) -> Longs:
        """A flag that a kernel sets to have this error raised."""
        self.faults.append((flag := np.zeros(1, np.int64), error))
        return Longs(flag)

    def per_part(self, items: int, elements_each: int) -> int:
        """How many items make a part, so that threads have several each."""
        if self.threads == 1:
            return items
        even = ceil_div(items, _PARTS_PER_THREAD * self.threads)
        return min(items, max(even, ceil_div(_LEAST_SHARED_WORK, max(elements_each, 1))))
