"""One block of memory for all the tensors of a plan. Tensors never alive together share it."""

import bisect
import functools
import threading
import weakref
from collections import defaultdict, deque

import numpy as np

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.tensor import Array, Storage, TensorInfo
from edgepool.ops.multiples import round_up
from edgepool.ops.runtime.backend import ALIGNMENT, Backend, Buffer
from edgepool.ops.runtime.host import aligned_bytes

_RECYCLED_BYTES = range(2**20, 2**28)


def lay_out(plan: Plan) -> tuple[dict[Storage, int], int]:
    """Each storage's offset in bytes, and the total. A storage takes the lowest gap that fits."""
    last_use = {x.storage: i for i, op in enumerate(plan.ops) for x in op.inputs}
    last_use.update((x.storage, len(plan.ops)) for x in plan.outputs.values())
    freed_after: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    taken: list[tuple[int, int]] = []
    offsets: dict[Storage, int] = {}
    total = 0

    def place(storage: Storage) -> None:
        nonlocal total
        length = round_up(storage.nbytes, ALIGNMENT)
        start = 0
        for begin, end in taken:
            if begin - start >= length:
                break
            start = end
        bisect.insort(taken, (start, start + length))
        freed_after[last_use.get(storage, 0)].append((start, start + length))
        offsets[storage], total = start, max(total, start + length)

    for tensor in plan.inputs.values():
        place(tensor.storage)
    for index, op in enumerate(plan.ops):
        place(op.output.storage)
        for span in freed_after.pop(index, ()):
            taken.remove(span)
    return offsets, total


class Arena:
    """An executor's memory on one backend. It grows to fit the largest plan, and all share it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.buffer: Buffer | None = None
        self.in_use = threading.Lock()
        self._returned: deque[Array] = deque(maxlen=2)

    @functools.cached_property
    def per_thread(self) -> "list[Arena]":
        return [Arena(backend) for backend in self.backend.per_thread_backends()]

    def result(self, info: TensorInfo) -> Array:
        """An array for the caller to keep.

        A large one reuses the memory of results that the caller has dropped, since the system takes
        longer to clear fresh pages than most kernels take to fill them.
        """
        if info.nbytes not in _RECYCLED_BYTES:
            return np.empty(info.shape, info.dtype)
        block = self._returned.popleft() if self._returned else None
        if block is None or not info.nbytes <= block.nbytes < 2 * info.nbytes:
            block = aligned_bytes(info.nbytes)
        lent = np.frombuffer(block.data[: info.nbytes], info.dtype)  # Views of it keep it alive.
        weakref.finalize(lent, _give_back, weakref.ref(self._returned), block).atexit = False
        return lent.reshape(info.shape)

    def reserve(self, nbytes: int) -> Buffer:
        if self.buffer is None or self.buffer.nbytes < nbytes:
            # Idle programs still hold the old blocks. Doubling keeps their sum below the new one.
            grown = 0 if self.buffer is None else min(2 * self.buffer.nbytes, nbytes + 2**28)
            self.buffer = self.backend.allocate(max(nbytes, grown, ALIGNMENT))
        return self.buffer


def _give_back(returned: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (blocks := returned()) is not None:
        blocks.append(block)
