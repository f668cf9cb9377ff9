"""Photos that a program holds: encoded files, PIL images and decoded frames."""

import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgepool.inputs import memory
from edgepool.inputs.source import MAX_ROW_BYTES, NO_ROWS, Source, stamp
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch


class PhotosInMemory(Source):
    """Files travel as they are, and the others as upright RGB or grey pixels."""

    def __init__(self, photos: Sequence[Any] | Array, column: str) -> None:
        self._photos, self._column = photos, column
        self.count = len(photos)
        self.row_bytes = sum(map(memory.row_bytes, photos)) // max(self.count, 1)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.stamps().tobytes()).hexdigest()

    def stamps(self) -> Array:
        stamps = np.zeros(self.count, np.uint64)
        for chunk in filter(len, self.chunks(None)):
            (photo,) = chunk.columns[self._column]
            shape = [] if isinstance(photo, bytes) else [b"%a" % [photo.shape]]
            stamps[chunk.rows] = stamp([*shape, photo.tobytes() if shape else photo])
        return stamps

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        for row, photo in enumerate(self._photos):
            try:
                if skip is None or not skip[row]:
                    yield Batch(np.array([row]), {self._column: [_as_sent(photo)]})
            except RowError as error:
                yield Batch(NO_ROWS, {}, {row: str(error)})


def _as_sent(photo: Any) -> bytes | Array:
    if memory.row_bytes(photo) > MAX_ROW_BYTES:
        raise RowError(f"The photo is too large. The limit is {MAX_ROW_BYTES >> 20} MiB.")
    if isinstance(photo, bytes | bytearray | memoryview):
        return bytes(photo)
    try:
        if isinstance(photo, str | os.PathLike):
            return _as_sent(Path(photo).read_bytes())
        if memory.is_image(photo):
            return _viewed(photo)
    except (OSError, ValueError) as error:
        raise RowError(f"Cannot read the photo: {error}.") from None
    if not (memory.is_frame(photo) and photo.size):
        found = (
            f"{photo.dtype} {list(photo.shape)}" if hasattr(photo, "dtype") else f"{photo!r:.60}"
        )
        raise RowError(f"A frame is uint8 [height, width, channels], but this is {found}.")
    if photo.shape[2:] == (4,):
        from PIL import Image

        return _viewed(Image.fromarray(photo))
    frame: Array = photo[..., 0] if photo.shape[2:] == (1,) else photo
    return frame


def _viewed(image: Any) -> Array:
    from PIL import ImageOps

    from edgepool.ops.rows.colours import eight_bit, in_srgb, rgb_profile

    upright: Any = ImageOps.exif_transpose(image)
    return np.asarray(in_srgb(eight_bit(upright), rgb_profile(image)))
