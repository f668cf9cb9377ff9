"""What a backend provides, and a workload's life: validate, create, execute, rebind."""

from __future__ import annotations

import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from edgepool.ops.compiler.narrowing import narrowed
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import FLOAT16, Array, DType, Storage, Tensor
from edgepool.ops.errors import BindingError, RowError, Unsupported
from edgepool.ops.immutable import immutable
from edgepool.ops.mapped import address_of, release
from edgepool.ops.runtime.resizing import Resizer

T = TypeVar("T")
BYTE: DType = np.dtype(np.uint8)
ALIGNMENT = 64


class Event(NamedTuple):
    """One execution of a workload. `start` is on the clock of `time.perf_counter`."""

    id: str
    kind: str
    backend: str
    start: float
    seconds: float
    multiplications: int


Profiler: TypeAlias = Callable[[Event], None]


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` elements at `offset` bytes into an allocation that belongs to one backend.

    `address` is where they start, if they are in this process's memory.
    """

    backend: Backend
    memory: Any
    dtype: DType
    size: int
    offset: int = 0
    writable: bool = True
    address: int = 0

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def part(self, offset: int, dtype: DType, size: int) -> Buffer:
        assert offset + size * dtype.itemsize <= self.nbytes
        start, address = self.offset + offset, self.address + offset
        return Buffer(self.backend, self.memory, dtype, size, start, self.writable, address)


class Workload(ABC):
    """What a backend makes of an op. It owns its packed constants, and borrows all other memory."""

    scratch_bytes = 0
    can_fail = True
    """False if the kernels never set a fault, which saves a call to `fault` after every run."""

    can_overflow = False
    """True if `overflowed` may be."""

    def __init__(self, backend: Backend, op: Op) -> None:
        self.backend = backend
        self.op = op
        self.inputs: tuple[Buffer | None, ...] = (None,) * len(op.inputs)
        self.output: Buffer | None = None
        self.scratch: Buffer | None = None

    @property
    def id(self) -> str:
        return self.op.id

    def bind(
        self, inputs: Sequence[Buffer | None], output: Buffer | None, scratch: Buffer | None = None
    ) -> None:
        """Binds a buffer to each storage, with None for a constant. A misfit changes no binding."""
        if len(inputs) != len(self.op.inputs):
            raise BindingError(f"{self.id} has {len(self.op.inputs)} inputs, not {len(inputs)}")
        for index, (tensor, buffer) in enumerate(zip(self.op.inputs, inputs, strict=True)):
            if not tensor.is_constant:
                self._check(f"input {index}", tensor.storage, buffer)
            elif buffer is not None:
                raise BindingError(f"input {index} of {self.id} is a constant, packed at creation")
        self._check("the output", self.op.output.storage, output)
        assert output is not None
        if not output.writable or any(x and self.backend.overlap(x, output) for x in inputs):
            raise BindingError(f"the output of {self.id} is read-only or overlaps an input")
        if self.scratch_bytes:
            self._check("the scratch memory", Storage(BYTE, self.scratch_bytes), scratch)
        self.lend(inputs, output, scratch)

    def lend(self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None) -> None:
        """`bind`, for buffers that are known to fit."""
        self.attach(inputs, output, scratch)
        self.inputs, self.output, self.scratch = tuple(inputs), output, scratch

    def rebind_input(self, index: int, buffer: Buffer) -> None:
        if not 0 <= index < len(self.inputs):
            raise BindingError(f"{self.id} has no input {index}")
        inputs = (*self.inputs[:index], buffer, *self.inputs[index + 1 :])
        self.bind(inputs, self.output, self.scratch)

    def rebind_output(self, buffer: Buffer) -> None:
        self.bind(self.inputs, buffer, self.scratch)

    def execute(self, profiler: Profiler | None = None) -> None:
        """Runs on the bound buffers, and returns when the output is whole."""
        if self.output is None:
            raise BindingError(f"{self.id} has no buffers yet. Call bind first.")
        start = time.perf_counter()
        self.launch()
        self.backend.finish()
        seconds = time.perf_counter() - start
        self.check()
        if profiler is not None:
            op = self.op
            profiler(Event(op.id, op.kind, self.backend.name, start, seconds, op.multiplications))

    def check(self) -> None:
        """Raises `RowError` if the last run, which must have finished, met data it cannot use."""
        if (fault := self.fault()) is not None:
            raise RowError(f"{self.id}: {fault}")

    def fault(self) -> RowError | None:
        """Reads and clears the flag that a kernel sets on meeting data it cannot use."""
        return None

    def overflowed(self) -> bool:
        """Reads and clears the flag that says that a value outgrew float16 in the last run."""
        return False

    @abstractmethod
    def attach(
        self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None
    ) -> None:
        """Points the kernels at buffers that are known to fit."""

    @abstractmethod
    def launch(self) -> None:
        """Starts the kernels."""

    def _check(self, role: str, storage: Storage, buffer: Buffer | None) -> None:
        if buffer is None or buffer.backend is not self.backend:
            raise BindingError(
                f"{role} of {self.id} needs a buffer of its {self.backend.name} backend"
            )
        if buffer.dtype != storage.dtype or buffer.size < storage.size:
            raise BindingError(
                f"{role} of {self.id} needs {storage.size:,} {storage.dtype} elements, "
                f"and the buffer has {buffer.size:,} of {buffer.dtype}"
            )


@immutable(eq=False)
class Packed(Generic[T]):
    """A constant in a backend's own form. It is shared for as long as a workload holds it."""

    value: T
    source: Array


class Backend(ABC):
    name: ClassVar[str]
    frugal = False
    """If set, packed weights are never larger than the originals, at some cost in speed."""

    may_grow: Callable[[Hashable, int], bool] | None = None
    """If set, it is asked for the bytes by which packing would grow the weight with a key."""

    filling_work = 0.0
    """About how many multiplications a first batch needs, to show how fast the device can be."""

    pads_chunks = False
    """If set, a program costs so much to make that a rare size of chunk borrows a larger one."""

    resizer: Resizer | None = None
    """If set, it resizes photos sooner than Pillow does. Any number of threads may call it."""

    def __init__(self, threads: int | None = None) -> None:
        self._packed: weakref.WeakValueDictionary[Hashable, Packed[Any]]
        self._packed = weakref.WeakValueDictionary()
        self._packing = threading.Lock()

    @staticmethod
    @abstractmethod
    def validate(op: Op) -> str | None:
        """Why the backend cannot run the op, or None. Needs no device, and allocates nothing."""

    @classmethod
    def is_present(cls) -> bool:
        """Whether to use the backend on this machine when the user has named none."""
        return True

    @property
    def has_float16(self) -> bool:
        """Whether this device computes in float16."""
        return False

    def takes_float16(self, op: Op) -> bool:
        """Whether a device that `has_float16` has such a kernel for the op, whatever its types."""
        return False

    def create(self, op: Op) -> Workload:
        """Packs the op's weights and picks its kernels."""
        return self.workload(self.checked(op))

    def checked(self, op: Op) -> Op:
        """The same op. Raises an error if this backend cannot run it."""
        if len(op.inputs) not in op.primitive.operands:
            raise BindingError(f"{op.id}: {op.kind} does not take {len(op.inputs)} inputs")
        is_narrow = op.output.dtype == FLOAT16 and self.has_float16 and self.takes_float16(op)
        if not is_narrow and (reason := self.validate(op)):
            raise Unsupported(f"{self.name} cannot run {op.id}: {reason}")
        return op

    def create_all(self, ops: Sequence[Op]) -> list[Workload]:
        """Workloads that will only ever run one after another."""
        return [self.create(op) for op in ops]

    def fuse(self, plan: Plan) -> Plan:
        """Applies the backend's own fusions to the plan for one row."""
        return plan

    def fuse_in_float16(self, plan: Plan, kept: Collection[str]) -> Plan:
        """`fuse`, and retypes the plan but for the nodes in `kept`."""
        return narrowed(self.fuse(plan), self.takes_float16, kept)

    def batch_rows(self, plan: Plan) -> int:
        """How many rows to compute at a time, given the plan for one row."""
        return max(1, min(64, 2**25 // max(plan.working_bytes, 1)))

    def head_ops(self, plan: Plan) -> int:
        """How many leading ops to split off, to run with a `batch_rows` of their own."""
        return 0

    def per_thread_backends(self) -> Sequence[Backend]:
        """A single-threaded backend for each thread, all sharing this one's packed weights."""
        return ()

    def side_by_side(self, works: Sequence[Callable[[], None]]) -> None:
        """Calls functions that drain one queue of work, each on a thread of its own.

        Some may never be called, so each must be able to do all the work.
        """
        for work in works:
            work()

    def sequence(self, workloads: Sequence[Workload]) -> Callable[[], None]:
        """A function that launches the workloads in turn, on whatever is bound by then.

        They must all have been lent the same scratch memory.
        """

        def launch() -> None:
            for workload in workloads:
                workload.launch()

        return launch

    def packed(self, tensor: Tensor, form: Hashable, pack: Callable[[Array], T]) -> Packed[T]:
        """`pack` of a constant's values, made once for each `form` however many plans use it."""
        source = tensor.storage.constant
        assert source is not None
        key = address_of(source), source.dtype, tensor.offset, tensor.shape, tensor.strides, form
        with self._packing:
            packed = self._packed.get(key)
            if packed is None:
                packed = self._packed[key] = Packed(pack(tensor.over(source)), source)
                release(source)
        return packed

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        apart = a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
        return a.memory is b.memory and not apart

    def wrap(self, array: Array) -> Buffer | None:
        """A buffer on a dense array's own memory, if kernels can reach that."""
        return None

    def sent_ahead(self, arrays: Iterable[Array]) -> AbstractContextManager[None]:
        """Within the block, `write` finds any part of the arrays on the device already.

        A thread may enter it while another computes.
        """
        return nullcontext()

    def prefetch(self, arrays: Iterable[Array]) -> None:  # noqa: B027
        """Says which arrays `write` will get next, so that they can travel while kernels run."""

    def finish(self) -> None:  # noqa: B027
        """Waits for all that was launched."""

    @abstractmethod
    def workload(self, op: Op) -> Workload:
        """`create` for an op that is known to be valid."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """A buffer of bytes, aligned to `ALIGNMENT`."""

    @abstractmethod
    def write(self, buffer: Buffer, array: Array) -> None:
        """Copies a dense array in, before anything that is launched later."""

    @abstractmethod
    def read(self, buffer: Buffer, array: Array) -> None:
        """Copies into a dense array, after all that was launched. It is whole after `finish`."""
