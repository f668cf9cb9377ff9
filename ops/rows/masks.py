"""The row step that turns a segmentation's output into a mask at the upright photo's size."""

from typing import ClassVar, Literal

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.decode import PLACE
from edgepool.ops.rows.findings import FOUND, MASK, SIZE
from edgepool.ops.wire import travels

MaskLayout = Literal["indices", "chance", "classes_first", "classes_last"]
MOST_CLASSES = 2**16 - 1
_COUNTED_AT_ONCE = 2**20


@travels
@immutable
class FindClasses:
    """Replaces the column `name`. With one `chance` a pixel, the class is 1 from a half up.

    Where the model saw nothing of the photo, the mask has the highest value of its type.
    """

    name: str
    layout: MaskLayout
    classes: int
    is_slow: ClassVar[bool] = True

    def apply(self, batch: Batch) -> Batch:
        from edgepool.ops.rows.drawing import mask_file  # Only photo jobs pay for Pillow.

        places, found, files, reasons = np.asarray(batch.columns[PLACE]), [], [], {}
        for position, output in enumerate(batch.columns[self.name]):
            planes = self._planes(np.asarray(output))
            if self.layout == "indices" and not 0 <= planes.min() <= planes.max() < MOST_CLASSES:
                reasons[position] = f"The model gave a class outside 0 to {MOST_CLASSES - 1}."
                planes = np.zeros_like(planes)
            mask = self._mask(planes, places[position])
            found.append(_shares(mask))
            files.append(mask_file(mask))
        others, sizes = batch.without(self.name, PLACE), places[:, 0].astype(int)
        done = batch.with_columns({**others, FOUND: found, SIZE: sizes, MASK: files})
        return done.failing(reasons)

    def best_classes(self, output: Array) -> Array:
        """For each of the model's own pixels."""
        planes = self._planes(output)
        if self.layout in ("indices", "chance"):
            return np.asarray(planes[0] if self.layout == "indices" else planes[0] >= 0.5)
        return np.asarray(planes.argmax(axis=0))

    def _planes(self, output: Array) -> Array:
        """[classes, height, width]."""
        output = output.squeeze()
        if self.layout == "classes_last":
            return np.moveaxis(output, -1, 0)
        return output if self.layout == "classes_first" else output[np.newaxis]

    def _mask(self, planes: Array, place: Array) -> Array:
        """Scores are interpolated before the best is chosen, so that edges are smooth."""
        from PIL import Image

        size, scale, offset, frame = place.astype(np.float64)
        sides = np.array(planes.shape[:0:-1])
        seen = np.array([offset, offset + frame * scale]).round().clip(0, size)
        source = ((seen - offset) / scale * sides / frame).clip(0, sides)
        (left, top), (right, bottom) = seen.astype(int).tolist()

        def enlarged(plane: Array, resample: int = Image.Resampling.BILINEAR) -> Array:
            image = Image.fromarray(plane.astype(np.float32))
            return np.asarray(image.resize((right - left, bottom - top), resample, (*source.flat,)))

        highest = max(self.classes - 1, planes.max() if self.layout == "indices" else 0)
        dtype = "uint8" if highest < 255 else "uint16"
        mask = np.full(size[::-1].astype(int), np.iinfo(dtype).max, dtype)
        part = mask[top:bottom, left:right]
        if self.layout == "indices":
            part[...] = enlarged(planes[0], Image.Resampling.NEAREST)
        elif self.layout == "chance":
            part[...] = enlarged(planes[0]) >= 0.5
        else:
            best = np.full(part.shape, -np.inf, np.float32)
            for index in np.unique(planes.argmax(axis=0)):
                scores = enlarged(planes[index])
                part[scores > best] = index
                np.fmax(best, scores, out=best)
        return mask


def _shares(mask: Array) -> Array:
    unseen = np.iinfo(mask.dtype).max
    pieces = np.array_split(mask.ravel(), mask.size // _COUNTED_AT_ONCE + 1)
    counts = np.sum([np.bincount(piece, minlength=unseen + 1)[:unseen] for piece in pieces], axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    return np.column_stack([order, counts[order] / mask.size]).astype(np.float32)
