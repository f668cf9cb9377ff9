"""The row step that turns photos' files into the pixels that a model sees."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from edgepool.ops.errors import RowError
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import PASSING, Batch, Column, RowStep
from edgepool.ops.rows.framing import Framing
from edgepool.ops.runtime.resizing import Resizer
from edgepool.ops.wire import travels

GEOMETRY = "_geometry"
"""The upright photo's width and height, then the scale and the offset, each for x and for y, that
take a point in the model's pixels to the photo's."""

PLACE, ORIGINAL = PASSING + "place", PASSING + "original"
"""The geometry as pairs, then the width and height of the model's input; the photo as it came."""


@travels
@immutable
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
    keeps_place: bool = False
    keeps_original: bool = False
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch, resizer: Resizer | None = None) -> Batch:
        from edgepool.ops.rows.pixels import framed  # Only photo jobs pay for Pillow.
        from edgepool.ops.rows.upright import read_upright

        framing, places = self.framing, np.empty((len(batch), 4, 2), np.float32)
        frame = (0, 0) if framing.is_open else (framing.height, framing.width)
        stack = np.empty((len(batch), *frame, len(self.channels)), np.uint8)
        rows, reasons = list(stack), {}
        for position, content in enumerate(batch.columns[self.name]):
            try:
                photo = read_upright(content, framing)
                photo = photo if self.to_srgb else photo._replace(profile=None)
                out = None if framing.is_open else rows[position]
                rows[position] = framed(photo, framing, self.channels, out, resizer)
            except RowError as error:
                reasons[position] = str(error)
                continue
            placement = framing.place(*photo.size)
            sides = framing.frame(*photo.size)
            places[position] = photo.size, placement.scale, placement.offset, sides
        columns: dict[str, Column] = {self.name: rows if framing.is_open else stack}
        if self.geometry:
            columns[GEOMETRY] = places[:, :3].reshape(-1, 6).copy()
        if self.keeps_place:
            columns[PLACE] = places
        if self.keeps_original:
            columns[ORIGINAL] = batch.columns[self.name]
        return batch.with_columns(columns).failing(reasons)


@immutable
class _DecodeWith:
    decode: Decode
    resizer: Resizer | None
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch) -> Batch:
        return self.decode.apply(batch, self.resizer)


def with_resizer(steps: Sequence[RowStep], resizer: Resizer | None) -> tuple[RowStep, ...]:
    """The same steps, with a backend to resize their photos. The pixels do not change."""
    return tuple(_DecodeWith(x, resizer) if isinstance(x, Decode) else x for x in steps)
