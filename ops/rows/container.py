"""Reads the packets of one stream of a media file. It needs PyAV, so others import it late."""

import contextlib
import io
import operator
from collections.abc import Iterator
from typing import Any, Literal

import av

from edgepool.ops.errors import RowError
from edgepool.ops.rows.track import set_up

_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,flac,mp3,aac"
"""None of them is a playlist. With no protocol either, FFmpeg can open nothing by itself."""

_JITTER = {"flac": 0, "ogg": 4096}
"""In these formats times count samples, to within so many."""

_SUSPECT_PACKETS, _FRAMING_BYTES, _SLACK_SECONDS = 3, 256, 1

_AVI_SLACK_SECONDS = 0.25
_UNKNOWN_AVI_LENGTH = 2**30
"""FFmpeg puts this in the header when it writes to a pipe."""


@contextlib.contextmanager
def opened(source: str | bytes, kind: Literal["video", "audio"]) -> Iterator[Any]:
    """The first stream of that kind, from a file's path or its content.

    Whatever goes wrong with the file is a `RowError`.
    """
    allowed = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    what = "video" if kind == "video" else "sound"
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source) as file,
            av.open(file, "r", container_options=allowed, metadata_errors="replace") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            own = (x for x in container.streams if x.type == kind and not x.disposition & cover)
            if (stream := next(own, None)) is None:
                raise RowError(f"The file has no {what} in it.")
            if stream.codec_context is None:
                raise RowError(f"The PyAV that is installed cannot decode the file's {what}.")
            set_up(stream.codec_context)
            for other in container.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
            yield stream
    except av.FFmpegError:
        raise RowError(
            f"The file is damaged, was never finished, or is no {what} in a format that is read."
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RowError(f"Cannot read the file: {cause}.") from None


class Packets:
    """A stream's packets. If damage ends them early, `is_cut_short` then says so.

    FFmpeg passes over damaged bytes in silence, which leaves a jump in time. `losses` has the size
    of each such jump in ticks, by the number of the packet after it. A variable frame rate has
    jumps too, so in video one counts only beside another sign of damage.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self.is_cut_short = stream, False
        self.losses: dict[int, int] = {}

    def __iter__(self) -> Iterator[Any]:
        stream, name = self._stream, self._stream.container.format.name
        packets: Iterator[Any] = filter(operator.attrgetter("size"), stream.container.demux(stream))
        if stream.type == "audio" and name in _JITTER:
            packets = self._in_sound(packets, _JITTER[name])
        elif stream.type == "video" and name == "mpegts":
            packets = self._in_video(packets, "dts")
        elif stream.type == "video" and name == "avi":
            packets = self._in_avi(packets)
        elif stream.type == "video" and name.startswith("matroska"):
            packets = self._in_video(self._in_matroska(), "pts")
        try:
            yield from packets
        except av.FFmpegError:
            self.is_cut_short = True
        self.is_cut_short |= lacks_packets(stream)

    def _in_sound(self, packets: Iterator[Any], jitter: int) -> Iterator[Any]:
        for number, (packet, jump) in enumerate(_with_jumps(packets, "pts")):
            if jump > jitter and number > _SUSPECT_PACKETS:  # A broadcast's clock starts anywhere.
                self.losses[number] = jump
            yield packet

    def _in_video(self, packets: Iterator[Any], clock: str) -> Iterator[Any]:
        suspect = -_SUSPECT_PACKETS
        for number, (packet, jump) in enumerate(_with_jumps(packets, clock)):
            suspect = number if packet.is_corrupt else suspect
            if number - suspect < _SUSPECT_PACKETS and jump > (packet.duration or 0) / 2:
                self.losses[number] = jump
            yield packet

    def _in_avi(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Notes an early end. The index is lost with it, but the header has the length in ticks."""
        stream, end, step = self._stream, 0, 0
        for packet in packets:
            end, step = packet.dts or end, (packet.dts or end) - end
            yield packet
        due = end + step + _AVI_SLACK_SECONDS / stream.time_base
        self.is_cut_short = due < stream.frames < _UNKNOWN_AVI_LENGTH

    def _in_matroska(self) -> Iterator[Any]:
        """Marks the packet after bytes that belong to no stream, and notes an early end."""
        container, reach, end, has_skipped = self._stream.container, None, 0.0, False
        for stream in container.streams:
            stream.discard = av.stream.Discard.default
        for packet in container.demux():
            if not packet.size or packet.pos is None:
                continue
            has_skipped |= reach is not None and packet.pos - reach > _FRAMING_BYTES
            has_more = packet.has_sidedata("matroska_block_additional")  # Such as transparency.
            reach = None if has_more else max(packet.pos, reach or 0) + packet.size
            end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == self._stream.index:
                packet.is_corrupt, has_skipped = has_skipped, False
                yield packet
        self.is_cut_short = (container.duration or 0) / av.time_base > end + _SLACK_SECONDS


def _with_jumps(packets: Iterator[Any], clock: str) -> Iterator[tuple[Any, int]]:
    """Each packet, and how long after the latest end so far it starts."""
    due = None
    for packet in packets:
        if (time := getattr(packet, clock)) is None:
            yield packet, 0
            continue
        jump, end = 0 if due is None else time - due, time + (packet.duration or 0)
        due = end if packet.is_keyframe or due is None else max(due, end)
        yield packet, jump


def lacks_packets(stream: Any) -> bool:
    """Whether the file's index has packets beyond its end."""
    if not len(entries := stream.index_entries):
        return False
    return bool(entries[-1].pos > stream.container.size - bool(entries[-1].size))
