"""A photo's bytes to the pixels that a model sees."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.wire import travels

GEOMETRY = "_geometry"
"""The upright photo's width and height, then the scale and the offset, each for x and for y, that
take a point in the model's pixels to the photo's."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Placement(NamedTuple):
    """The part of a photo that is kept, and where it lands in the model's frame."""

    source: Box
    target: tuple[int, int, int, int]

    @property
    def scale(self) -> tuple[float, float]:
        """The photo's pixels to one of the model's."""
        source, target = self
        return (
            (source[2] - source[0]) / (target[2] - target[0]),
            (source[3] - source[1]) / (target[3] - target[1]),
        )

    @property
    def offset(self) -> tuple[float, float]:
        x, y = self.scale
        return self.source[0] - self.target[0] * x, self.source[1] - self.target[1] * y


@travels
@dataclass(frozen=True)
class Framing:
    """How a photo of any size fills `width` by `height`.

    `crop` resizes it to cover `zoom` times the frame and keeps the centre. `squash` is the same,
    but does not keep the photo's proportions.
    """

    height: int
    width: int
    resize: Literal["stretch", "crop", "squash", "letterbox"] = "stretch"
    zoom: float = 1.0
    filter: str = "bilinear"

    def place(self, width: int, height: int) -> Placement:
        scale_x, scale_y = self.width / width, self.height / height
        if self.resize == "crop":
            scale_x = scale_y = max(scale_x, scale_y)
        elif self.resize == "letterbox":
            scale_x = scale_y = min(scale_x, scale_y)
        left, right, first_x, last_x = _span(width, scale_x * self.zoom, self.width)
        top, bottom, first_y, last_y = _span(height, scale_y * self.zoom, self.height)
        return Placement((left, top, right, bottom), (first_x, first_y, last_x, last_y))


def _span(side: int, scale: float, frame: int) -> tuple[float, float, int, int]:
    """Along one axis: the bounds in the photo, then in the frame, with the two centred."""
    resized = max(round(side * scale), 1)
    kept = min(resized, frame)
    cut, margin = (resized - kept) // 2, (frame - kept) // 2
    return cut * side / resized, (cut + kept) * side / resized, margin, margin + kept


@travels
@dataclass(frozen=True)
class Decode:
    """Turns the files in the column `name` into uint8 [height, width, channels]."""

    name: str
    framing: Framing
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    geometry: bool = False
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch) -> Batch:
        from edgepool.ops.rows.pixels import read_pixels  # Only photo jobs pay for Pillow.

        shape = len(batch), self.framing.height, self.framing.width, len(self.channels)
        pixels, geometry = np.empty(shape, np.uint8), np.empty((len(batch), 6), np.float32)
        reasons = {}
        for position, content in enumerate(batch.columns[self.name]):
            try:
                size = read_pixels(content, self.framing, self.channels, pixels[position])
            except RowError as error:
                reasons[position] = str(error)
                continue
            placement = self.framing.place(*size)
            geometry[position] = *size, *placement.scale, *placement.offset
        columns: dict[str, Column] = {self.name: pixels}
        if self.geometry:
            columns[GEOMETRY] = geometry
        return batch.with_columns(columns).failing(reasons)
