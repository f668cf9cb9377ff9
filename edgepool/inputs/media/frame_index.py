"""Which packet holds each frame of a video, and when that is shown. Mostly the packets tell."""

import array
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from edgepool.inputs.media.truncation import is_truncated
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.container import Packets, opened
from edgepool.ops.rows.track import MAX_FRAME_PIXELS, Track, padded_packet

_A_FRAME_A_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")
_PROGRESSIVE_OR_UNKNOWN = (0, 1)
_MOST_PROBED = 2000


class FrameIndex(NamedTuple):
    """Packets are numbered in the file's order. `shown` has the packet of each frame.

    `keys` are the packets where decoding can start. With `recovers_slowly`, as under intra refresh,
    frames are whole only two such packets later. Each of the `tracks` holds from its packet on.
    Packets are missing just before each of the `losses`.
    """

    tracks: dict[int, Track]
    sizes: Array
    keys: Array
    shown: Array
    times: Array
    tick: float
    turns: int
    is_mirrored: bool
    recovers_slowly: bool
    is_cut_short: bool
    losses: list[int]


def frame_index(path: str) -> FrameIndex:
    with opened(path, "video") as stream:
        context, packets, tick = stream.codec_context, Packets(stream), stream.time_base
        if context.width * context.height > MAX_FRAME_PIXELS:
            raise RowError(f"The frames are too large: {context.width} x {context.height} pixels.")
        tracks, rows = {0: Track.of(context)}, array.array("q")
        first, key_count, due, is_timed, recovers_slowly = None, 0, 0, True, False
        for number, packet in enumerate(packets):
            is_timed &= packet.pts is not None
            pts = next(x for x in (packet.pts, packet.dts, due) if x is not None)
            due = pts + (packet.duration or 1)
            rows.extend((pts, packet.size, packet.is_keyframe, packet.is_discard))
            if packet.has_sidedata("new_extradata"):
                extradata = bytes(packet.get_sidedata("new_extradata"))
                tracks[number] = Track(context.name, extradata, tracks[0].settings)
            if packet.is_keyframe and (key_count := key_count + 1) == 2 and context.name == "h264":
                recovers_slowly = not _decodes_alone(tracks[max(tracks)], packet)
            if first is None and (packet.is_keyframe or number < _MOST_PROBED):
                packet.pts = number
                first = next(_frames(context, packet), None)
        first = first or next(_frames(context, None), None)
        if first is None:
            raise RowError(f"No frame of the video can be decoded as {context.name}.")
        stamps, sizes, is_key, is_hidden = np.frombuffer(rows, np.int64).reshape(-1, 4).T
        # AVI has no times of showing, and neither has a file that was made from a raw stream.
        is_untold = stream.container.format.name == "avi" or (np.diff(stamps) > 0).all()
        is_plain = context.codec.canonical_name in _A_FRAME_A_PACKET and (
            context.name != "h264" or context.field_order in _PROGRESSIVE_OR_UNKNOWN
        )
        is_cut_short = packets.is_cut_short or is_truncated(path)
        is_told = is_timed and is_plain and not (context.reorder_depth and is_untold)
    keys = np.flatnonzero(is_key)
    if not len(keys) or first.pts < keys[0]:
        keys = np.append(0, keys)
    group = np.searchsorted(keys, np.arange(len(stamps)), "right")
    if is_told:  # Times may start again at a keyframe, as where two recordings were joined.
        is_early = (group == 1) & (stamps < min(stamps[first.pts], stamps[keys[0]]))
        order = np.lexsort((stamps, group))
        shown = order[((group > 0) & ~is_early & (is_hidden == 0))[order]]
    else:
        shown = np.fromiter(_shown_by_decoding(path), np.int64)
    in_order = stamps[shown][np.lexsort((stamps[shown], group[shown]))]
    times = in_order * float(tick.numerator) / tick.denominator
    facts = float(tick), *_orientation(first), recovers_slowly, is_cut_short
    return FrameIndex(tracks, sizes, keys, shown, times, *facts, list(packets.losses))


def _shown_by_decoding(path: str) -> Iterator[int]:
    """A packet that cannot be decoded counts as a frame, so that its stretch reports the damage."""
    with opened(path, "video") as stream:
        context, has_begun = stream.codec_context, False
        context.options["skip_loop_filter"] = "all"
        for number, packet in enumerate(Packets(stream)):
            packet.pts, has_begun = number, has_begun or packet.is_keyframe
            try:
                yield from (frame.pts for frame in context.decode(packet))
            except av.FFmpegError:
                yield from [number] * has_begun
        yield from (frame.pts for frame in _frames(context, None))


def _frames(context: Any, packet: Any) -> Iterator[Any]:
    with contextlib.suppress(av.FFmpegError):
        yield from context.decode(packet)


def _decodes_alone(track: Track, packet: Any) -> bool:
    decoder = track.decoder()
    try:
        return bool(decoder.decode(padded_packet(bytes(packet))) or decoder.decode(None))
    except av.FFmpegError:  # Damage says nothing of how the video was made.
        return True


def _orientation(frame: Any) -> tuple[int, bool]:
    """The quarter turns anticlockwise that stand a frame upright, and whether it is mirrored."""
    if (found := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 0, False
    a, b, _, c, d = np.frombuffer(bytes(found), np.int32)[:5].tolist()
    return round(math.atan2(c, d) / (math.pi / 2)) % 4, a * d < b * c
