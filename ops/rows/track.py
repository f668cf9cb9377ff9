"""What a decoder must know of a stream of video or sound, once its packets leave their file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgepool.ops.errors import RowError
from edgepool.ops.wire import travels

MEDIA = "_media"
"""The column of parents: each is a packed stretch of video, piece of a recording, or photo."""

MAX_FRAME_PIXELS = 8192 * 8192
_SETTINGS = {
    "video": (
        "width",
        "height",
        "pix_fmt",
        "bits_per_coded_sample",
        "color_range",
        "colorspace",
        "reorder_depth",
    ),
    "audio": ("sample_rate", "layout"),
}
_SILENT_ON_DAMAGE = ("hevc", "mjpeg")
"""These decoders neither fail on a damaged frame nor mark it, unless they are told to."""


@travels
@dataclass(frozen=True)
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
        decoder.extradata, decoder.thread_count = self.extradata or None, 1
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        if self.codec in _SILENT_ON_DAMAGE:
            decoder.options["err_detect"] = "explode"
        for name in _SETTINGS[decoder.type]:
            if name in self.settings:
                setattr(decoder, name, self.settings[name])
        return decoder


def damaged(what: str, start: float, end: float) -> RowError:
    return RowError(f"The {what} is damaged between {start:.3f} s and {end:.3f} s.")
