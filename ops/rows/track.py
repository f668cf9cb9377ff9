"""What a decoder must know of a stream of video or sound, once its packets leave their file."""

from collections.abc import Mapping
from typing import Any

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.immutable import immutable
from edgepool.ops.wire import travels

MEDIA = "_media"
"""The column of parents: each is a packed stretch of video, piece of a recording, or photo."""

MAX_FRAME_PIXELS = 8192 * 8192
_COLOURS = ("pix_fmt", "bits_per_coded_sample", "color_range", "colorspace")
_SETTINGS = {
    "video": ("width", "height", *_COLOURS, "reorder_depth"),
    "audio": ("sample_rate", "layout"),
}
_CHECKS = {"hevc": "explode", "mjpeg": "explode", "flac": "crccheck+explode"}
"""These decoders neither fail on a damaged frame nor mark it, unless they are told to."""


@travels
@immutable
class Track:
    codec: str
    extradata: bytes
    settings: Mapping[str, int | str]

    @staticmethod
    def of(context: Any) -> "Track":
        """From the codec context of a stream in a file."""
        values = {name: getattr(context, name) for name in _SETTINGS[context.type]}
        settings = {name: getattr(x, "name", x) for name, x in values.items() if x}
        return Track(context.name, context.extradata or b"", settings)

    def decoder(self) -> Any:
        import av

        try:
            decoder = av.CodecContext.create(self.codec, "r")
        except ValueError:
            raise RowError(f"The PyAV that is installed cannot decode {self.codec}.") from None
        decoder.extradata = self.extradata or None
        set_up(decoder)
        for name in _SETTINGS[decoder.type]:
            if name in self.settings:
                setattr(decoder, name, self.settings[name])
        return decoder


@travels
@immutable(eq=False)
class PacketRun:
    """Packets, one after another in `content`. Each lies between two of the `bounds`."""

    content: bytes
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def packet(self, place: int) -> Any:
        return padded_packet(self.content[self.bounds[place] : self.bounds[place + 1]])


def padded_packet(content: bytes) -> Any:
    """Decoders read past a packet's end, and need zeros there. `av.Packet(content)` has none."""
    import av

    packet = av.Packet(len(content))
    packet.update(content)
    return packet


def set_up(decoder: Any) -> None:
    decoder.thread_count, checks = 1, _CHECKS.get(decoder.name, "0")
    decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS), "err_detect": checks}


def damaged(what: str, start: float, end: float) -> RowError:
    return RowError(f"The {what} is damaged between {start:.3f} s and {end:.3f} s.")
