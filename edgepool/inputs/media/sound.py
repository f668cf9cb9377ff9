"""Cuts a recording into pieces whose windows equal those of the whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import av
import numpy as np

from edgepool.inputs.media.container import Packets, Span, contents, cut_short, opened, too_large
from edgepool.inputs.media.sample_index import SampleIndex, sample_index
from edgepool.inputs.media.source import Cut
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.resampling import resampled, sliding
from edgepool.ops.rows.track import damaged
from edgepool.ops.rows.windows import Coded, SoundPiece, SoundWindows

_PRIMING_PACKETS = {"pcm": 1, "flac": 1, "vorbis": 2, "mp3float": 32}
"""After so many packets, these decoders give the samples that they would from the file's start.

Others never do. Those of AAC and AC-3 draw noise from a generator that runs through the whole file.
"""

_WHOLE_ONLY = ("aac", "ac3", "alac", "opus")
_FILTER_SECONDS = 0.05
"""More than the resampler's filter reaches to either side."""

_PIECE_SECONDS, _PIECE_BYTES, _MOST_WINDOWS = 60, 2**22, 4096
_SAMPLE_BYTES = 4
_MOST_MISSING = 10_000


@dataclass(frozen=True)
class SoundCutter:
    """A row has up to `most` windows. Without `most`, it is a whole recording."""

    windows: SoundWindows
    most: int | None
    unit: ClassVar[str] = "windows"

    def takes(self, name: str) -> bool:
        return True

    def plan(self, path: str) -> Sequence[Cut]:
        index, windows = sample_index(path), self.windows
        seconds, hop = max(int(index.ends[-1]), 1) / index.rate, windows.hop / windows.rate
        total = count = math.ceil(round(seconds / hop, 6)) or 1
        if self.most:
            longest = min(_PIECE_SECONDS, seconds * _PIECE_BYTES / index.sizes.sum(dtype=int))
            count = max(min(self.most, _MOST_WINDOWS, int(longest / hop)), 1)
        codec = index.track.codec.split("_")[0]
        is_coded = index.is_exact and codec in _PRIMING_PACKETS
        is_coded |= count >= total and codec in (*_PRIMING_PACKETS, *_WHOLE_ONLY)
        plan = []
        for first in range(0, total, count):
            own = min(count, total - first)
            length = (own - 1) * windows.hop + windows.length
            times = first * hop, min(first * hop + length / windows.rate, seconds)
            piece = SoundPiece(first, own if first + own < total else None, times)
            span = Span(0, 0, length * _SAMPLE_BYTES)
            if is_coded and not index.is_chained:
                piece, span = self._coded(index, piece, length, _PRIMING_PACKETS.get(codec, 0))
            problem = too_large(span)
            mend = "`edgepool run` cuts a recording for a model with state, and `submit` cannot."
            plan.append(Cut(f"{problem} {mend}") if problem else Cut(piece, own, span))
        return [*plan, Cut(cut_short(seconds))] if index.is_cut_short else plan

    def parents(self, path: str, plan: Sequence[Cut]) -> Iterator[SoundPiece | str]:
        with opened(path, "audio") as stream:
            if plan[0].parent.sound is None:
                yield from self._decoded(stream, [cut.parent for cut in plan])
                return
            for cut, packets in zip(plan, contents(stream, [x.span for x in plan]), strict=True):
                yield replace(cut.parent, sound=replace(cut.parent.sound, packets=packets))

    def _coded(
        self, index: SampleIndex, piece: SoundPiece, length: int, priming: int
    ) -> tuple[SoundPiece, Span]:
        """The packets for `length` samples at the model's rate, with a margin for the resampler."""
        rate, ends, head = self.windows.rate, index.ends, index.head
        start, common = piece.first * self.windows.hop, math.gcd(rate, index.rate)
        periods = max(math.floor((start / rate - _FILTER_SECONDS) * common), 0)
        origin = periods * index.rate // common
        lead_stop = int(np.searchsorted(ends, origin, "right"))
        first, lead = (lead_stop - priming, priming) if lead_stop - priming >= head else (0, head)
        reach = ((start + length) / rate + _FILTER_SECONDS) * index.rate
        stop = max(int(np.searchsorted(ends, math.ceil(reach))) + 1, head)
        if piece.count is None or stop > len(ends) - head:
            stop = len(ends)
        end = int(ends[stop - 1]) if stop < len(ends) else None
        trims = {at - first: trim for at, trim in index.trims.items() if first <= at < stop}
        coded = Coded(index.track, lead, int(ends[first + lead - 1]), origin, end, trims)
        span = Span(first, stop, int(index.sizes[first:stop].sum(dtype=int)))
        return replace(piece, offset=start - periods * rate // common, sound=coded), span

    def _decoded(self, stream: Any, pieces: Sequence[SoundPiece]) -> Iterator[SoundPiece | str]:
        """Pieces of samples. The last takes all that is left, since the length was an estimate."""
        windows, gaps = self.windows, list[float]()
        step = windows.hop * (pieces[0].count or _MOST_WINDOWS)
        blocks = resampled(_with_gaps_filled(stream, gaps), windows.rate)
        runs = sliding(blocks, step + max(windows.length - windows.hop, 0), step)
        nothing: Array = np.empty(0, np.float32)
        for piece in pieces:
            if piece.count:
                samples = next(runs, nothing)
            else:
                samples = np.concatenate([nothing, *(run[:step] for run in runs)])
            start, end = piece.seconds
            is_damaged = any(start <= gap < end for gap in gaps)
            yield str(damaged("sound", start, end)) if is_damaged else replace(piece, sound=samples)


def _with_gaps_filled(stream: Any, gaps: list[float]) -> Iterator[Any]:
    """The frame before stands in for a damaged packet, so that later times stay right.

    The packet's time goes into `gaps`, unless it is the file's last, which is often a tag.
    """
    seconds, time, frame, lost = 0.0, None, None, 0
    for packet in itertools.chain(Packets(stream), [None]):
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError:
            lost += frame is not None
            continue
        if lost > (packet is None):
            gaps.append(seconds)
            frames, lost = [frame] * _missing(frame, time, frames, lost) + frames, 0
        for frame in frames:
            seconds, time = seconds + frame.samples / frame.sample_rate, frame.time
            yield frame


def _missing(last: Any, time: float | None, frames: Sequence[Any], lost: int) -> int:
    """How many frames like the `last`, which was at `time`, lay between it and the next."""
    if time is None or not frames or frames[0].time is None:
        return lost
    count = round((frames[0].time - time) * last.sample_rate / last.samples) - 1
    return count if 0 <= count <= _MOST_MISSING else lost
