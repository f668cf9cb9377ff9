"""Cuts a recording into pieces whose windows equal those of the whole.

A short file travels as it is. A longer one travels as runs of its packets if those decode to the
same samples wherever they start, and else as samples.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import av
import numpy as np

from edgepool.inputs.media.sample_index import EDGE_PACKETS, SampleIndex, sample_index
from edgepool.inputs.media.source import Cut
from edgepool.inputs.media.spans import CHANGED, Span, contents, cut_short, too_large
from edgepool.inputs.media.truncation import is_truncated
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.container import lacks_packets, opened
from edgepool.ops.rows.resampling import resampled, sliding, with_gaps_filled
from edgepool.ops.rows.track import damaged
from edgepool.ops.rows.windows import Coded, SoundPiece, SoundWindows

_PRIMING_PACKETS = {"pcm": 1, "flac": 1, "vorbis": 2, "mp3float": 32}
"""After so many packets, these decoders give the samples that they would from the file's start.

Others never do. Those of AAC and AC-3 draw noise from a generator that runs through the whole file.
"""

_FILTER_SECONDS = 0.05
"""More than the resampler's filter reaches to either side."""

_PIECE_SECONDS, _PIECE_BYTES, _MOST_WINDOWS = 60, 2**22, 4096
_SAMPLE_BYTES = 4


@immutable
class SoundCutter:
    """A row has up to `most` windows. Without `most`, it is a whole recording."""

    windows: SoundWindows
    most: int | None
    unit: ClassVar[str] = "windows"

    def takes(self, name: str) -> bool:
        return True

    def plan(self, path: str) -> Sequence[Cut]:
        with opened(path, "audio") as stream:
            seconds, size = (stream.container.duration or 0) / av.time_base, stream.container.size
            total, count = self._counts(seconds, size)
            is_cut_short = lacks_packets(stream) or is_truncated(path)
            is_one_row = seconds > 0 and size <= _PIECE_BYTES and total <= count
            whole = Cut(SoundPiece(0, None, (0.0, seconds), sound=b""), total, Span(0, 0, size))
            # A FLAC file states only its number of samples, so its packets must be counted.
            if is_one_row and not is_cut_short and stream.container.format.name != "flac":
                return [whole]
            index = sample_index(stream)
        if is_cut_short or index.is_cut_short:
            return [*self._pieces(index), Cut(cut_short(index.seconds))]
        return [whole] if is_one_row else self._pieces(index)

    def parents(self, path: str, plan: Sequence[Cut]) -> Iterator[SoundPiece | str]:
        if isinstance((first := plan[0].parent).sound, bytes):
            yield replace(first, sound=_content(path, plan[0].span.nbytes))
            return
        with opened(path, "audio") as stream:
            if first.sound is None:
                yield from self._decoded(stream, [cut.parent for cut in plan])
                return
            for cut, packets in zip(plan, contents(stream, [x.span for x in plan]), strict=True):
                yield replace(cut.parent, sound=replace(cut.parent.sound, packets=packets))

    def _counts(self, seconds: float, nbytes: int) -> tuple[int, int]:
        """About how many windows a recording has, and how many go in each of its rows."""
        hop = self.windows.hop / self.windows.rate
        total = max(math.ceil(round(seconds / hop, 6)), 1)
        if not self.most:
            return total, total
        longest = min(_PIECE_SECONDS, max(seconds, hop) * _PIECE_BYTES / max(nbytes, 1))
        return total, max(min(self.most, _MOST_WINDOWS, math.ceil(longest / hop)), 1)

    def _pieces(self, index: SampleIndex) -> Sequence[Cut]:
        windows, seconds = self.windows, index.seconds
        total, count = self._counts(seconds, int(index.sizes.sum(dtype=int)))
        priming = index.is_exact and _PRIMING_PACKETS.get(index.track.codec.split("_")[0])
        plan = []
        for first in range(0, total, count):
            own, start = min(count, total - first), first * windows.hop
            length = (own - 1) * windows.hop + windows.length
            end = (start + max(length, own * windows.hop)) / windows.rate
            times = start / windows.rate, min(end, seconds)
            piece = SoundPiece(first, own if first + own < total else None, times)
            span = Span(0, 0, length * _SAMPLE_BYTES)
            if priming:
                piece, span = self._coded(index, piece, length, priming)
                if any(span.first < loss < span.stop for loss in index.losses):
                    plan.append(Cut(str(damaged("sound", *times))))
                    continue
            problem = too_large(span)
            mend = "`edgepool run` cuts a recording for a model with state, and `submit` cannot."
            plan.append(Cut(f"{problem} {mend}") if problem else Cut(piece, own, span))
        return plan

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
        if piece.count is None or stop > len(ends) - EDGE_PACKETS:
            stop = len(ends)
        end = int(ends[stop - 1]) if stop < len(ends) else None
        trims = {at - first: trim for at, trim in index.trims.items() if first <= at < stop}
        coded = Coded(index.track, lead, int(ends[first + lead - 1]), origin, end, trims)
        span = Span(first, stop, int(index.sizes[first:stop].sum(dtype=int)))
        return replace(piece, offset=start - periods * rate // common, sound=coded), span

    def _decoded(self, stream: Any, pieces: Sequence[SoundPiece]) -> Iterator[SoundPiece | str]:
        """Pieces of samples. The last takes all that is left, since the length was an estimate."""
        windows, gaps = self.windows, list[tuple[float, float]]()
        step = windows.hop * (pieces[0].count or _MOST_WINDOWS)
        blocks = resampled(with_gaps_filled(stream, gaps), windows.rate)
        runs = sliding(blocks, step + max(windows.length - windows.hop, 0), step)
        nothing: Array = np.empty(0, np.float32)
        for piece in pieces:
            if piece.count:
                samples = next(runs, nothing)
            else:
                samples = np.concatenate([nothing, *(run[:step] for run in runs)])
            start, end = piece.seconds
            is_damaged = any(start < to and (since < end or not piece.count) for since, to in gaps)
            yield str(damaged("sound", start, end)) if is_damaged else replace(piece, sound=samples)


def _content(path: str, size: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if len(content := file.read(size + 1)) == size:
            return content
    raise RowError(CHANGED)
