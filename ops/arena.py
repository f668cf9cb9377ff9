"""One block of memory for all the tensors of a plan, shared by those never alive together."""

import bisect
from collections import defaultdict

from edgepool.ops.backend import ALIGNMENT, Backend, Buffer
from edgepool.ops.plan import Plan
from edgepool.ops.tensor import Storage


def lay_out(plan: Plan) -> tuple[dict[Storage, int], int]:
    """Each storage's offset in bytes, and the total. A storage takes the lowest gap that fits."""
    last_use = {x.storage: i for i, step in enumerate(plan.steps) for x in step.inputs}
    last_use.update((x.storage, len(plan.steps)) for x in plan.outputs.values())
    freed_after: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    taken: list[tuple[int, int]] = []
    offsets: dict[Storage, int] = {}
    total = 0

    def place(storage: Storage) -> None:
        nonlocal total
        length = -(-storage.nbytes // ALIGNMENT) * ALIGNMENT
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
    for index, step in enumerate(plan.steps):
        place(step.output.storage)
        for span in freed_after.pop(index, ()):
            taken.remove(span)
    return offsets, total


class Arena:
    """An executor's memory on one backend. It grows to fit the largest plan, and all share it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.buffer: Buffer | None = None

    def reserve(self, nbytes: int) -> Buffer:
        if self.buffer is None or self.buffer.nbytes < nbytes:
            # Doubling bounds the old blocks that idle plans still hold by the size of the new one.
            grown = 0 if self.buffer is None else min(2 * self.buffer.nbytes, nbytes + 2**28)
            self.buffer = self.backend.allocate(max(nbytes, grown, ALIGNMENT))
        return self.buffer
