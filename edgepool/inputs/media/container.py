"""Reads the packets of one stream of a media file."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import av

from edgepool.inputs.source import MAX_ROW_BYTES
from edgepool.inputs.text_files import printable
from edgepool.ops.errors import RowError

_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,flac,mp3,aac"
"""None of them is a playlist. With no protocol either, FFmpeg can open nothing by itself."""


class Span(NamedTuple):
    """The packets from `first` up to `stop`, which hold `nbytes`."""

    first: int
    stop: int
    nbytes: int


@contextlib.contextmanager
def opened(path: str, kind: Literal["video", "audio"]) -> Iterator[Any]:
    """The file's first stream of that kind. Whatever goes wrong with the file is a `RowError`."""
    allowed = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    what = "video" if kind == "video" else "sound"
    try:
        with (
            open(path, "rb", buffering=0) as file,
            av.open(file, "r", container_options=allowed, metadata_errors="replace") as container,
        ):
            cover = av.stream.Disposition.attached_pic
            own = (x for x in container.streams if x.type == kind and not x.disposition & cover)
            if (stream := next(own, None)) is None:
                raise RowError(f"The file has no {what} in it.")
            if stream.codec_context is None:
                raise RowError(f"The PyAV that is installed cannot decode the file's {what}.")
            stream.codec_context.thread_count = 1
            for other in container.streams:
                if other is not stream:
                    other.discard = av.stream.Discard.all
            yield stream
    except av.FFmpegError:
        raise RowError(
            f"The file is damaged, was never finished, or is no {what} in a format that is read."
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError(printable(f"Cannot read the file: {cause}.")) from None


class Packets:
    """A stream's packets. If damage ends them early, `is_cut_short` then says so."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.is_cut_short = stream, False

    def __iter__(self) -> Iterator[Any]:
        container = self._stream.container
        try:
            yield from (packet for packet in container.demux(self._stream) if packet.size)
        except av.FFmpegError:
            self.is_cut_short = True
        if len(entries := self._stream.index_entries):
            self.is_cut_short |= entries[-1].pos > container.size - bool(entries[-1].size)


def cut_short(seconds: float) -> str:
    return f"The file is damaged or cut short from {seconds:.3f} s on."


def too_large(span: Span) -> str | None:
    if span.nbytes <= MAX_ROW_BYTES:
        return None
    return f"{span.nbytes >> 20} MiB must be decoded in one go, of at most {MAX_ROW_BYTES >> 20}."


def contents(stream: Any, spans: Iterable[Span]) -> Iterator[tuple[bytes, ...]]:
    """The packets of each span. Spans may overlap, but none starts before the one before it."""
    packets = enumerate(Packets(stream))
    held: collections.deque[tuple[int, bytes]] = collections.deque()
    read = 0
    for first, stop, nbytes in spans:
        while held and held[0][0] < first:
            held.popleft()
        while read < stop and (found := next(packets, None)):
            if (read := found[0] + 1) > first:
                held.append((found[0], bytes(found[1])))
        own = tuple(content for number, content in held if number < stop)
        if sum(map(len, own)) != nbytes:
            raise RowError("The file changed while the job ran.")
        yield own
