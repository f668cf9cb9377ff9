"""Where a photo of any size lands in a model's input. This is arithmetic, and needs no pixels."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from edgepool.ops.immutable import immutable
from edgepool.ops.wire import travels

MAX_SIDE = 8192
_SLACK = 1e-6
"""Keeps a product that is whole but for a rounding error from being rounded down."""

Size = tuple[int, int]
"""Width, height."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Placement(NamedTuple):
    """The part of a photo that is kept, and where it lands in the model's frame."""

    source: Box
    target: tuple[int, int, int, int]

    @property
    def scale(self) -> tuple[float, float]:
        """How many of the photo's pixels make one of the model's, across and down."""
        source, target = self
        return (
            (source[2] - source[0]) / (target[2] - target[0]),
            (source[3] - source[1]) / (target[3] - target[1]),
        )

    @property
    def offset(self) -> tuple[float, float]:
        """Where the frame's top left corner lies in the photo."""
        x, y = self.scale
        return self.source[0] - self.target[0] * x, self.source[1] - self.target[1] * y


@travels
@immutable
class Framing:
    """How a photo is resized, then cropped or padded with `fill` to `width` by `height`.

    | `resize`        | The photo is resized                                                    |
    |-----------------|-------------------------------------------------------------------------|
    | stretch, squash | to `zoom` times the frame, whatever its proportions                     |
    | crop            | to cover `zoom` times the frame                                         |
    | letterbox       | to fit in `zoom` times the frame                                        |
    | nearer          | to cover or to fit, whichever changes it less (DPT)                     |
    | edges           | to a short side of `shortest`, or less to keep the long one within      |
    |                 | `longest` (DETR). 0 is no demand                                        |
    | thumbnail       | to the frame's short side, and then again to fit (Donut)                |
    | cutout          | from a central square, 1 / `zoom` of its short side (Perceiver)         |
    | square          | after it is padded to a square, with a Gaussian filter (OWLv2)          |

    The resized sides are whole numbers of `multiple`. If `is_open`, the resized photo is itself
    the frame, so rows differ in shape. `even_centre` rounds half a cropped pixel to an even number,
    as torchvision does. `late_centre` puts an odd pixel of padding first, as transformers does.
    """

    height: int
    width: int
    resize: Literal[
        "stretch", "squash", "crop", "letterbox", "nearer", "edges", "thumbnail", "cutout", "square"
    ] = "stretch"
    zoom: float = 1.0
    filter: str = "bilinear"
    rounding: Literal["nearest", "half_up", "down"] = "nearest"
    anchor: Literal["centre", "even_centre", "late_centre", "corner"] = "centre"
    fill: tuple[int, ...] = (114,)
    shortest: int = 0
    longest: int = 0
    multiple: int = 1
    is_open: bool = False

    def frame(self, width: int, height: int) -> Size:
        """The size of the model's input for a photo of this size."""
        return self._resized(width, height) if self.is_open else (self.width, self.height)

    def place(self, width: int, height: int) -> Placement:
        frame = self.frame(width, height)
        if self.resize == "square":
            return Placement((0, 0, max(width, height), max(width, height)), (0, 0, *frame))
        if self.resize == "cutout":
            side = max(int(min(width, height) / self.zoom + _SLACK), 1)
            x, y = (width - side) // 2, (height - side) // 2
            return Placement((x, y, x + side, y + side), (0, 0, *frame))
        across, down = self._resized(width, height)
        left, right, first_x, last_x = self._span(width, across, frame[0])
        top, bottom, first_y, last_y = self._span(height, down, frame[1])
        return Placement((left, top, right, bottom), (first_x, first_y, last_x, last_y))

    def before_thumbnail(self, width: int, height: int) -> Size:
        """The size after the first of a thumbnail's two resizes."""
        short = min(self.width, self.height)
        return short * width // min(width, height), short * height // min(width, height)

    def with_plain_rounding(self) -> "Framing":
        """The same but for half pixels, which it rounds in the default way."""
        anchor = "centre" if self.anchor == "even_centre" else self.anchor
        return replace(self, rounding="nearest", anchor=anchor)

    def _resized(self, width: int, height: int) -> Size:
        if self.resize == "edges":
            return self._by_edges(width, height)
        if self.resize == "thumbnail":
            width, height = self.before_thumbnail(width, height)
        x, y = scales = self.width / width, self.height / height
        if self.resize == "crop":
            x = y = max(scales)
        elif self.resize in ("letterbox", "thumbnail"):
            x = y = min(scales)
        elif self.resize == "nearer":
            x = y = min(y, x, key=lambda scale: abs(1 - scale))
        return self._whole(width * (x * self.zoom)), self._whole(height * (y * self.zoom))

    def _by_edges(self, width: int, height: int) -> Size:
        short, long = sorted((width, height))
        wanted: float = self.shortest or short
        if self.longest:
            wanted = min(wanted, self.longest * short / long)
        if round(wanted) != short:  # Not `_SLACK`: transformers too falls a pixel short at times.
            short, long = round(wanted), int(wanted * long / short)
        short, long = self._whole(short), self._whole(long)
        return (short, long) if width < height else (long, short)

    def _whole(self, side: float) -> int:
        count = side / self.multiple
        if self.rounding != "nearest":
            count = math.floor(count + (0.5 if self.rounding == "half_up" else _SLACK))
        return max(round(count), 1) * self.multiple

    def _span(self, side: int, resized: int, frame: int) -> tuple[float, float, int, int]:
        """Along one axis: the bounds in the photo, then those in the frame."""
        kept = min(resized, frame)
        cut, margin = (resized - kept) // 2, (frame - kept) // 2
        if self.anchor == "corner":
            cut = margin = 0
        elif self.anchor == "even_centre":
            cut = round((resized - kept) / 2)
        elif self.anchor == "late_centre":
            margin = frame - kept - margin
        return cut * side / resized, (cut + kept) * side / resized, margin, margin + kept
