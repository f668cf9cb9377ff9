"""Decodes a stretch of video into the frames that a job takes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.children import KEY
from edgepool.ops.rows.track import MEDIA, PacketRun, Track, damaged

FRAME, TIME = "frame", "time"


@wire.travels
@immutable(eq=False)
class VideoStretch:
    """Packets from a keyframe on, in the order in which they are decoded.

    `wanted` has the place among them of each frame to take, in the order in which they are shown.
    `frames` and `times` are those frames' own in the file. A frame is mirrored if it `is_mirrored`,
    and then gets `turns` quarter turns anticlockwise. The packets in `unused` are not decoded.
    """

    track: Track
    wanted: Array
    frames: Array
    times: Array
    turns: int = 0
    is_mirrored: bool = False
    unused: tuple[int, ...] = ()
    packets: PacketRun | None = None

    def limited(self, count: int) -> "VideoStretch":
        some = slice(count)
        return replace(
            self, wanted=self.wanted[some], frames=self.frames[some], times=self.times[some]
        )


@wire.travels
@immutable
class VideoFrames:
    """Gives upright RGB frames in the column `name`. A photo among the videos is one frame."""

    name: str
    needs: ClassVar[tuple[str, ...]] = ("av",)

    def children(self, parent: Mapping[str, Any]) -> Iterator[Mapping[str, Column]]:
        stretch = wire.unpack(parent[MEDIA])
        if isinstance(stretch, bytes):
            yield self._child(stretch, 0, 0.0)
            return
        for number, pixels in enumerate(_upright_frames(stretch)):
            yield self._child(pixels, stretch.frames[number], stretch.times[number])

    def _child(self, content: Array | bytes, frame: int, time: float) -> Mapping[str, Column]:
        return {self.name: [content], KEY + FRAME: np.array([frame]), KEY + TIME: np.array([time])}


def as_frames(photos: Batch) -> Batch:
    """The results of photos, in the form that a job with videos gives them."""
    keys = {FRAME: np.zeros(len(photos), np.int64), TIME: np.zeros(len(photos))}
    columns = {**keys, **photos.columns}.items() if len(photos) else ()
    return photos.with_columns(
        {name: [column[at : at + 1] for at in range(len(photos))] for name, column in columns}
    )


def _upright_frames(stretch: VideoStretch) -> Iterator[Array]:
    import av

    colours, given = av.video.reformatter.VideoReformatter(), 0
    # HEVC with temporal layers may refer to a frame that counts as no reference. So a failure with
    # skipping proves no damage.
    for skips in (True, False) if stretch.track.codec == "hevc" else (True,):
        try:
            for frame in itertools.islice(_wanted_frames(stretch, skips), given, None):
                pixels = colours.reformat(frame, format="rgb24", threads=1).to_ndarray()
                yield np.rot90(pixels[:, ::-1] if stretch.is_mirrored else pixels, stretch.turns)
                given += 1
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            continue
        if given == len(stretch.wanted):
            return
    where = damaged("video", stretch.times[0], stretch.times[-1])
    raise RowError(f"{where} Frames {stretch.frames[0]} to {stretch.frames[-1]} have no results.")


def _wanted_frames(stretch: VideoStretch, skips: bool) -> Iterator[Any]:
    """Ends early at damage. With `skips`, only wanted frames and references are decoded."""
    assert stretch.packets
    decoder, wanted, unused = stretch.track.decoder(), stretch.wanted.tolist(), set(stretch.unused)
    remaining, is_wanted = iter(wanted), set(wanted)
    for place in [*range(max(wanted) + 1), None]:
        if place in unused:
            continue
        packet = None
        if place is not None:
            packet = stretch.packets.packet(place)
            packet.pts = place
            decoder.skip_frame = "NONREF" if skips and place not in is_wanted else "DEFAULT"
        for frame in decoder.decode(packet):
            if frame.is_corrupt or (frame.pts in is_wanted and frame.pts != next(remaining, None)):
                return
            if frame.pts in is_wanted:
                yield frame
