"""Reads the packets of one stream of a media file. It needs PyAV, so others import it late."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, Literal

import av

from edgepool.ops.errors import RowError
from edgepool.ops.rows.track import set_up

_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,flac,mp3,aac"
"""None of them is a playlist. With no protocol either, FFmpeg can open nothing by itself."""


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
    """A stream's packets. If damage ends them early, `is_cut_short` then says so."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.is_cut_short = stream, False

    def __iter__(self) -> Iterator[Any]:
        try:
            for packet in self._stream.container.demux(self._stream):
                if packet.size:
                    yield packet
        except av.FFmpegError:
            self.is_cut_short = True
        self.is_cut_short |= lacks_packets(self._stream)


def lacks_packets(stream: Any) -> bool:
    """Whether the file's index has packets beyond its end."""
    if not len(entries := stream.index_entries):
        return False
    return bool(entries[-1].pos > stream.container.size - bool(entries[-1].size))
