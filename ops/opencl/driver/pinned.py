"""Large uploads to a card that has memory of its own.

A driver moves ordinary memory through a pinned buffer on one thread, far below the speed of the
bus. Here several threads fill the buffer, and each chunk leaves as soon as it is full.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.runtime.backend import BYTE

CHUNK_BYTES = 2**22
_BUFFER_BYTES = 16 * CHUNK_BYTES
_THREADS = 8


class PinnedMemory:
    def __init__(self, queue: cl.CommandQueue) -> None:
        memory = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, _BUFFER_BYTES)
        mapped, _ = cl.enqueue_map_buffer(
            queue, memory, cl.map_flags.WRITE, 0, (_BUFFER_BYTES,), BYTE
        )
        self._buffer: Array = mapped
        self._queue = queue
        self._threads = ThreadPoolExecutor(_THREADS)

    def upload(self, memory: cl.Buffer, offset: int, array: Array) -> None:
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, data.size, _BUFFER_BYTES):
            self._send(memory, offset + start, data[start : start + _BUFFER_BYTES])

    def _send(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        def fill(start: int) -> Array:
            part = slice(start, min(start + CHUNK_BYTES, data.size))
            self._buffer[part] = data[part]
            return self._buffer[part]

        starts = range(0, data.size, CHUNK_BYTES)
        events = [
            cl.enqueue_copy(self._queue, memory, chunk, dst_offset=offset + at, is_blocking=False)
            for at, chunk in zip(starts, self._threads.map(fill, starts), strict=True)
        ]
        cl.wait_for_events(events)
