"""The row step that turns photos' files into the pixels that a model sees."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.framing import Framing
from edgepool.ops.wire import travels

GEOMETRY = "_geometry"
"""The upright photo's width and height, then the scale and the offset, each for x and for y, that
take a point in the model's pixels to the photo's."""


@travels
@dataclass(frozen=True)
class Decode:
    """Turns the files or frames in the column `name` into uint8 [height, width, channels].

    Without `to_srgb`, RGB colour profiles are ignored. A `MemoryError` is no fault of the row's, so
    it is left to the engine.
    """

    name: str
    framing: Framing
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    geometry: bool = False
    to_srgb: bool = False
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch) -> Batch:
        from PIL import Image  # Only photo jobs pay for Pillow.

        from edgepool.ops.rows.pixels import framed
        from edgepool.ops.rows.upright import Upright, read_upright

        framing, geometry = self.framing, np.empty((len(batch), 6), np.float32)
        frame = (0, 0) if framing.is_open else (framing.height, framing.width)
        stack = np.empty((len(batch), *frame, len(self.channels)), np.uint8)
        rows, reasons = list(stack), {}
        for position, content in enumerate(batch.columns[self.name]):
            try:
                if isinstance(content, np.ndarray):
                    photo = Upright.of(Image.fromarray(content))
                else:
                    photo = read_upright(content, framing)
                photo = photo if self.to_srgb else photo._replace(profile=None)
                out = None if framing.is_open else rows[position]
                rows[position] = framed(photo, framing, self.channels, out)
            except RowError as error:
                reasons[position] = str(error)
                continue
            placement = framing.place(*photo.size)
            geometry[position] = *photo.size, *placement.scale, *placement.offset
        columns: dict[str, Column] = {self.name: rows if framing.is_open else stack}
        if self.geometry:
            columns[GEOMETRY] = geometry
        return batch.with_columns(columns).failing(reasons)
