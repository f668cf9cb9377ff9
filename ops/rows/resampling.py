"""Decoded sound as mono samples at one rate, and those as windows. Neither holds all of it."""

import gc
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array

_MOST_MISSING = 10_000
_BLOCK_SAMPLES = 2**14
"""The C library maps fresh pages for each block that is much larger, which is slower."""


def with_gaps_filled(stream: Any, gaps: list[tuple[float, float]]) -> Iterator[Any]:
    """The frame before stands in for a damaged packet, so that later times stay right.

    The packet's times go into `gaps`, unless it is the file's last, which is often a tag.
    """
    import av

    from edgepool.ops.rows.container import Packets

    seconds, time, frame, lost = 0.0, None, None, 0
    for number, packet in enumerate(itertools.chain(packets := Packets(stream), [None])):
        lost += number in packets.losses and frame is not None
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError:
            lost += frame is not None
            continue
        if lost > (packet is None):
            assert frame is not None
            count, lost = _missing(frame, time, frames, lost), 0
            gaps.append((seconds, seconds + max(count, 1) * frame.samples / frame.sample_rate))
            frames = [frame] * count + frames
        for frame in frames:
            seconds, time = seconds + frame.samples / frame.sample_rate, frame.time
            yield frame


def _missing(last: Any, time: float | None, frames: Sequence[Any], lost: int) -> int:
    """How many frames like the `last`, which was at `time`, lay between it and the next."""
    if time is None or not frames or frames[0].time is None:
        return lost
    count = round((frames[0].time - time) * last.sample_rate / last.samples) - 1
    return count if 0 <= count <= _MOST_MISSING else lost


def resampled(frames: Iterable[Any], rate: int) -> Iterator[Array]:
    """Blocks of float32. A broadcast may change its channels or its rate along the way."""
    import av

    for _, alike in itertools.groupby(frames, lambda x: (x.sample_rate, x.layout.nb_channels)):
        resampler = av.AudioResampler("flt", "mono", rate, threads=1)
        for block in itertools.chain(_blocks(alike), [None]):
            yield from (frame.to_ndarray()[0] for frame in resampler.resample(block))
        del resampler
        gc.collect(0)  # Its filters form a cycle, and the collector does not see their buffers.


def _blocks(frames: Iterable[Any]) -> Iterator[Any]:
    """A call of the resampler costs more than the samples of one packet do."""
    import av

    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        if queue.samples >= _BLOCK_SAMPLES:
            yield queue.read()
    if queue.samples:
        yield queue.read()


def part_of(frame: Any, start: int, stop: int) -> Any:
    import av

    queue, frame.pts = av.AudioFifo(), None
    queue.write(frame)
    if start:
        queue.read(start)
    return queue.read(stop - start)


def sliding(blocks: Iterable[Array], length: int, hop: int, start: int = 0) -> Iterator[Array]:
    """A window at `start` and at each `hop` after it. Those that reach the end are shorter."""
    held: list[Array] = [np.empty(0, np.float32)]
    size = 0
    for block in blocks:
        held.append(block)
        if (size := size + len(block)) < start + length:
            continue
        samples = np.concatenate(held)
        while start + length <= size:
            yield samples[start : start + length]
            start += hop
        used = min(start, size)
        held, start, size = [samples[used:]], start - used, size - used
    samples = np.concatenate(held)
    yield from (samples[at : at + length] for at in range(start, size, hop))
