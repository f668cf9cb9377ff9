"""Cuts a video into stretches that each start at a keyframe."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from edgepool.inputs.listing import is_video
from edgepool.inputs.media.frame_index import FrameIndex, frame_index
from edgepool.inputs.media.source import Cut
from edgepool.inputs.media.spans import Span, contents, cut_short, too_large
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.container import opened
from edgepool.ops.rows.frames import VideoStretch
from edgepool.ops.rows.track import damaged

_FEW_PACKETS, _FEW_BYTES = 16, 2**21
"""Keyframes that lie closer than this share a stretch."""

_MOST_FRAMES, _LEAD_A_FRAME = 128, 16
_TIME_SLACK = 5e-4
"""Matroska rounds times to milliseconds."""


@immutable
class VideoCutter:
    """Takes each `every`th frame, or `fps` a second. A row has up to `most` of them."""

    every: int | None
    fps: float | None
    most: int
    unit: ClassVar[str] = "frames"

    def takes(self, name: str) -> bool:
        return is_video(name)

    def plan(self, path: str) -> Sequence[Cut]:
        index = frame_index(path)
        frames = self._taken(index)
        ranks = np.full(len(index.sizes), -1)
        ranks[index.shown] = np.arange(len(index.shown))
        runs = self._runs(index, frames, _entries(index, ranks, frames))
        plan = [_cut(index, ranks, first, own) for first, own in runs]
        firsts = [first for first, _ in runs]
        for loss in index.losses:
            last = bisect.bisect_left(firsts, loss) - 1
            for number in range(bisect.bisect_left(firsts, firsts[last]), last + 1):
                if number == last or plan[number].span.stop >= loss:
                    times = index.times[[*runs[number][1], *ranks[loss : loss + 1].clip(0)]]
                    plan[number] = Cut(str(damaged("video", times[0], times.max())))
        return [*plan, Cut(cut_short(index.times[-1]))] if index.is_cut_short else plan

    def parents(self, path: str, plan: Sequence[Cut]) -> Iterator[VideoStretch]:
        with opened(path, "video") as stream:
            for cut, packets in zip(plan, contents(stream, [x.span for x in plan]), strict=True):
                yield replace(cut.parent, packets=packets)

    def _taken(self, index: FrameIndex) -> Array:
        """With `fps`, the first frame in each period, counted from the first frame."""
        if self.fps is None:
            return np.arange(0, len(index.shown), self.every or 1)
        seconds = index.times - index.times[0] + min(index.tick / 2, _TIME_SLACK) + 1e-9
        return np.flatnonzero(np.diff(np.floor(seconds * self.fps), prepend=-1))

    def _runs(self, index: FrameIndex, frames: Array, entries: Array) -> list[tuple[int, Array]]:
        """The first packet of each stretch, and its frames."""
        runs: list[tuple[int, Array]] = []
        most = min(self.most, _MOST_FRAMES)
        starts = np.flatnonzero(np.diff(entries, prepend=-1))
        for first, own in zip(entries[starts].tolist(), np.split(frames, starts[1:]), strict=True):
            if runs and _joins(index, *runs[-1], first) and len(runs[-1][1]) + len(own) <= most:
                runs[-1] = runs[-1][0], np.append(runs[-1][1], own)
                continue
            # Each part decodes from the keyframe, so the more packets there are, the larger it is.
            size = max(most, (index.shown[own].max() - first) // _LEAD_A_FRAME**2 * _LEAD_A_FRAME)
            runs += zip(itertools.repeat(first), np.array_split(own, -(-len(own) // size)))
        return runs


def _entries(index: FrameIndex, ranks: Array, frames: Array) -> Array:
    """The packet at which decoding must start, for each frame.

    In an open GOP, the frames that are shown before their keyframe also need the GOP before.
    """
    own = np.searchsorted(index.keys, index.shown[frames], "right") - 1
    back = (frames < ranks[index.keys[own]]).astype(int) + 2 * index.recovers_slowly
    return np.minimum.accumulate(index.keys[(own - back).clip(0)][::-1])[::-1]


def _joins(index: FrameIndex, first: int, frames: Array, next_first: int) -> bool:
    is_small = (
        next_first - first < _FEW_PACKETS and index.sizes[first:next_first].sum() < _FEW_BYTES
    )
    is_alike = not any(first < start <= next_first for start in index.tracks)
    return bool(is_small and is_alike and next_first <= index.shown[frames].max() + 1)


def _cut(index: FrameIndex, ranks: Array, first: int, frames: Array) -> Cut:
    wanted, times = index.shown[frames], index.times[frames]
    span = Span(first, stop := int(wanted.max()) + 1, int(index.sizes[first:stop].sum()))
    if problem := too_large(span):
        where = f"between {times[0]:.3f} s and {times[-1]:.3f} s"
        return Cut(f"Keyframes are too far apart {where}: {problem} Encode the video again.")
    own = ranks[first:stop]
    unused = np.flatnonzero((own >= 0) & (own < own[0])).tolist() if first > index.keys[0] else ()
    track = index.tracks[max(start for start in index.tracks if start <= first)]
    stretch = VideoStretch(
        track, wanted - first, frames, times, index.turns, index.is_mirrored, tuple(unused)
    )
    return Cut(stretch, len(frames), span)
