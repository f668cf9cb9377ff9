"""Large uploads to a card that has memory of its own.

A driver moves ordinary memory through a pinned buffer on one thread, far below the speed of the
bus. Here several threads do so, each with a buffer of its own.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from edgepool.ops.backend import BYTE
from edgepool.ops.tensor import Array

CHUNK_BYTES = 2**21
_MOST_THREADS = 6


class PinnedMemory:
    def __init__(self, queue: cl.CommandQueue) -> None:
        count = min(os.cpu_count() or 1, _MOST_THREADS)
        self._queue = queue
        self._chunks = [_pinned(queue) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)

    def upload(self, memory: cl.Buffer, offset: int, array: Array) -> None:
        data, count = array.reshape(-1).view(np.uint8), len(self._chunks)

        def send(thread: int) -> None:
            for start in range(thread * CHUNK_BYTES, data.size, count * CHUNK_BYTES):
                part = data[start : start + CHUNK_BYTES]
                chunk = self._chunks[thread][: part.size]
                chunk[:] = part
                cl.enqueue_copy(self._queue, memory, chunk, dst_offset=offset + start)

        list(self._threads.map(send, range(count)))


def _pinned(queue: cl.CommandQueue) -> Array:
    memory = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, CHUNK_BYTES)
    return cl.enqueue_map_buffer(queue, memory, cl.map_flags.WRITE, 0, (CHUNK_BYTES,), BYTE)[0]
