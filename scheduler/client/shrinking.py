"""Decides by cost whether the client or the boards decode a job's photos."""

import functools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch, in_halves
from edgepool.ops.rows.decode import Decode
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.team import apply_steps
from edgepool.ops.runtime.cores import default_threads
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.request import BatchSource, JobRequest
from edgepool.scheduler.ledger import trips
from edgepool.scheduler.planning.task_size import DECODED_BYTES_A_SECOND

_LEAST_GAIN = 2
_PROBE_BYTES = 2**17, 2**19, 2**21
_TELLING_SECONDS = 0.1
_FRESH_SECONDS = 60
_OUT_OF_MEMORY = (
    "The client ran out of memory as it shrank the photo. Retry it where there is more."
)
_speeds: weakref.WeakKeyDictionary[Link, tuple[float, float]] = weakref.WeakKeyDictionary()
_undecoding: weakref.WeakKeyDictionary[RowPipeline, RowPipeline] = weakref.WeakKeyDictionary()
"""The same object each time, since a warm pipeline's placement is kept under it."""


def shrunk_if_quicker(link: Link, request: JobRequest, pool_seconds: float) -> JobRequest:
    """The request with its first step moved to the source, or else the same request.

    `pool_seconds` is how long the pool as a whole takes for a row. The client runs the very step
    that a board would, so results and the reasons for failures are the same.
    """
    pipeline, source = request.pipeline, request.source
    decode = pipeline.before[0] if pipeline.before and not pipeline.splitter else None
    if not isinstance(decode, Decode) or decode.keeps_original:
        return request
    shrunk_bytes = pipeline.survey.tensors[decode.name].nbytes
    if source.row_bytes < _LEAST_GAIN * shrunk_bytes:
        return request
    threads, speed = default_threads(), _upload_speed(link)
    if not pays(source.row_bytes, shrunk_bytes, speed, min(threads, source.count), pool_seconds):
        return request
    rest = _undecoding.setdefault(pipeline, replace(pipeline, before=pipeline.before[1:]))
    return replace(request, pipeline=rest, source=_Shrunk(source, decode, shrunk_bytes, threads))


def pays(
    file_bytes: int, shrunk_bytes: int, speed: float, threads: int, pool_seconds: float
) -> bool:
    """Whether the link holds the pool back, and shrinking would deliver photos much sooner."""
    decoding = file_bytes / DECODED_BYTES_A_SECOND / max(threads, 1)
    return file_bytes / speed > max(pool_seconds, _LEAST_GAIN * max(shrunk_bytes / speed, decoding))


def _upload_speed(link: Link) -> float:
    """Bytes a second. It sends more and more, until the time tells."""
    speed, measured_at = _speeds.get(link, (0, -math.inf))
    if time.monotonic() - measured_at > _FRESH_SECONDS:
        speed = 0
        for nbytes in _PROBE_BYTES:
            start = time.perf_counter()
            trips.send_in_vain(link, nbytes)
            seconds = max(time.perf_counter() - start - link.round_trip, 1e-6)
            speed = max(speed, nbytes / seconds)
            if seconds > _TELLING_SECONDS:
                break
        _speeds[link] = speed, time.monotonic()
    return speed


class _Shrunk:
    """A source of photos that gives the pixels that the model sees."""

    def __init__(self, source: BatchSource, decode: Decode, row_bytes: int, threads: int) -> None:
        self._source, self._decode, self._threads = source, decode, threads
        self.count, self.notes, self.children = source.count, source.notes, source.children
        self.row_bytes = row_bytes

    def ids(self) -> Iterator[str | int] | None:
        return self._source.ids()

    def batches(self, size: Callable[[], int], skip: Array | None) -> Iterator[Batch]:
        decode = functools.partial(apply_steps, [self._decode], threads=self._threads)
        for files in self._source.batches(lambda: max(size(), 2 * self._threads), skip):
            batch, start = in_halves(decode, files, (MemoryError,), lambda _: _OUT_OF_MEMORY), 0
            if batch.failures:
                yield batch.only_failures()
            while start < len(batch):
                yield (part := batch.part(start, start + size()))
                start += len(part)
