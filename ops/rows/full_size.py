"""The row step that goes back to each full-size photo, once it is known what is in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.decode import ORIGINAL, Decode
from edgepool.ops.rows.findings import DRAWN, FOUND, MASK, THEN
from edgepool.ops.wire import travels

if TYPE_CHECKING:
    from edgepool.ops.rows.upright import Upright


@travels
@immutable
class AtFullSize:
    """It `draws` the findings on the photo, and cuts out each object and frames it with `cut`."""

    draws: bool = False
    labels: tuple[str, ...] = ()
    cut: Decode | None = None
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch) -> Batch:
        made: list[dict[str, Any]] = []
        reasons = {}
        for position in range(len(batch)):
            try:
                made.append(self._made({name: x[position] for name, x in batch.columns.items()}))
            except RowError as error:
                reasons[position] = str(error)
        batch = batch.failing(reasons)
        columns = {name: [row[name] for row in made] for name in (made[0] if made else ())}
        return batch.with_columns({**batch.without(ORIGINAL), **columns})

    def _made(self, row: Mapping[str, Any]) -> dict[str, Any]:
        from edgepool.ops.rows import drawing  # Only photo jobs pay for Pillow.
        from edgepool.ops.rows.colours import in_srgb
        from edgepool.ops.rows.upright import read_upright

        if not (self.draws or len(row[FOUND])):
            return {THEN: {}}
        photo, made = read_upright(row[ORIGINAL]), dict[str, Any]()
        if self.cut:
            made[THEN] = _crops(photo, row[FOUND][:, 2:], self.cut) if len(row[FOUND]) else {}
        if self.draws:
            image = in_srgb(photo.image, photo.profile)
            if MASK in row:
                made[DRAWN] = drawing.with_mask(image, row[MASK])
            else:
                made[DRAWN] = drawing.with_boxes(image, row[FOUND], self.labels)
        return made


def _crops(photo: Upright, boxes: Array, decode: Decode) -> Mapping[str, Column]:
    """Each box is rounded to whole pixels, and keeps at least one."""
    from edgepool.ops.rows.colours import in_srgb

    starts = np.minimum(boxes[:, :2].round(), np.subtract(photo.size, 1))
    bounds = np.hstack([starts, np.maximum(boxes[:, 2:].round(), starts + 1)]).astype(int)
    image, framed = photo.image, []
    for box in bounds.tolist():  # One at a time, since each may be as large as the photo.
        crop = np.asarray(in_srgb(image.crop(box), photo.profile))
        framed.append(decode.apply(Batch(np.zeros(1, np.int64), {decode.name: [crop]})))
    if (crops := Batch.join(framed)).failures:
        raise RowError(crops.failures[0])
    return dict(crops.columns)
