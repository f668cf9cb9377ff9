"""An upright image to the pixels that a model sees."""

import math

import numpy as np
from PIL import Image

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.colours import in_srgb
from edgepool.ops.rows.framing import MAX_SIDE, Box, Framing, Size
from edgepool.ops.rows.upright import Upright

_GAUSSIAN_REACH = 4
"""A Gaussian filter is cut off at this many deviations, as SciPy's is."""


def framed(photo: Upright, framing: Framing, channels: str, out: Array | None = None) -> Array:
    """uint8 [height, width, channels], in `out` if that is given."""
    width, height = framing.frame(*photo.size)
    if width * height > MAX_SIDE**2:
        raise RowError(f"The model would get {width} x {height} pixels. Give --size and --resize.")
    if out is None:
        out = np.empty((height, width, len(channels)), np.uint8)
    source, (left, top, right, bottom) = framing.place(*photo.size)
    image = in_srgb(_resized(photo, framing, source, (right - left, bottom - top)), photo.profile)
    if image.size != (width, height):
        fill = framing.fill[::-1] if channels == "BGR" else framing.fill
        out[...] = round(sum(fill) / len(fill)) if channels == "L" else fill
    pixels = np.atleast_3d(np.asarray(image.convert("L") if channels == "L" else image))
    out[top:bottom, left:right] = pixels[..., ::-1] if channels == "BGR" else pixels
    return out


def _resized(photo: Upright, framing: Framing, source: Box, size: Size) -> Image.Image:
    image, box = photo.image, photo.in_image(source)
    if framing.resize == "square":
        pixels = np.asarray(image)
        for count in size[::-1]:
            pixels = _gaussian_rows(pixels, max(image.size), count, framing.fill[0]).swapaxes(0, 1)
        return Image.fromarray(pixels.round().astype(np.uint8))
    resample = Image.Resampling[framing.filter.upper()]
    if framing.resize == "cutout":  # The filter must not reach the pixels outside the square.
        x, y = math.floor(box[0]), math.floor(box[1])
        image = image.crop((x, y, math.ceil(box[2]), math.ceil(box[3])))
        box = box[0] - x, box[1] - y, box[2] - x, box[3] - y
    elif framing.resize == "thumbnail":
        between = framing.before_thumbnail(*photo.size)
        if math.prod(between) <= MAX_SIDE**2:
            image = image.resize(between, resample, box)
            return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2.0)
    return image.resize(size, resample, box)


def _gaussian_rows(pixels: Array, padded: int, count: int, fill: int) -> Array:
    """Pads to `padded` rows, blurs, and interpolates `count` rows, as scikit-image resizes."""
    step = padded / count
    deviation = max((step - 1) / 2, 1e-3)
    reach = int(_GAUSSIAN_REACH * deviation + 0.5)
    blur = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviation) ** 2)
    above, part = np.divmod((np.arange(count) + 0.5) * step - 0.5, 1)
    weights = (np.outer(1 - part, [*blur, 0]) + np.outer(part, [0, *blur])) / blur.sum()
    result = np.zeros((count, *pixels.shape[1:]), np.float32)
    for tap, weight in enumerate(weights.astype(np.float32).T, -reach):
        mirrored = padded - 1 - np.abs(padded - 1 - np.abs(above.astype(int) + tap))
        rows = pixels[mirrored.clip(0, len(pixels) - 1)]
        rows[mirrored >= len(pixels)] = fill
        result += weight.reshape(-1, *[1] * (pixels.ndim - 1)) * rows
    return result
