"""Buffers for backends that compute in this process's memory."""

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.mapped import address_of
from edgepool.ops.runtime.backend import ALIGNMENT, BYTE, Backend, Buffer


def aligned_bytes(nbytes: int) -> Array:
    raw = np.empty(nbytes + 2 * ALIGNMENT, np.uint8)  # Kernels may read a little past the end.
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + nbytes]


def elements(buffer: Buffer) -> Array:
    flat: Array = buffer.memory[buffer.offset : buffer.offset + buffer.nbytes].view(buffer.dtype)
    return flat


class HostBackend(Backend):
    """A buffer's memory is a flat array of bytes."""

    def allocate(self, nbytes: int) -> Buffer:
        memory = aligned_bytes(nbytes)
        return Buffer(self, memory, BYTE, nbytes, address=address_of(memory))

    def wrap(self, array: Array) -> Buffer | None:
        if not (array.flags.c_contiguous and array.flags.aligned):
            return None
        memory = array.reshape(-1).view(np.uint8)
        return Buffer(
            self, memory, array.dtype, array.size, 0, array.flags.writeable, address_of(array)
        )

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        if a.memory is b.memory:
            return super().overlap(a, b)
        return np.may_share_memory(elements(a), elements(b))

    def write(self, buffer: Buffer, array: Array) -> None:
        elements(buffer)[: array.size] = array.reshape(-1)

    def read(self, buffer: Buffer, array: Array) -> None:
        array.reshape(-1)[:] = elements(buffer)[: array.size]
