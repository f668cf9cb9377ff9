"""An upright image to the pixels that a model sees."""

import math

import numpy as np
from PIL import Image

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.colours import in_srgb
from edgepool.ops.rows.framing import MAX_SIDE, Box, Framing, Size
from edgepool.ops.rows.upright import Upright
from edgepool.ops.runtime.resizing import FILTERS, Resizer, axis_weights

_GAUSSIAN_REACH = 4
"""A Gaussian filter is cut off at this many deviations, as SciPy's is."""

_MOST_COPIED_SIDE = 4096
"""A backend resizes a copy of Pillow's pixels, which for a huge photo takes too much memory."""

# glibc would hand each photo's memory back, and then wait for the system to clear it again. Once a
# large block has been freed, it keeps the smaller ones for reuse.
np.empty(2**24, np.uint8)


def framed(
    photo: Upright,
    framing: Framing,
    channels: str,
    out: Array | None = None,
    resizer: Resizer | None = None,
) -> Array:
    """uint8 [height, width, channels], in `out` if that is given."""
    width, height = framing.frame(*photo.size)
    if width * height > MAX_SIDE**2:
        raise RowError(f"The model would get {width} x {height} pixels. Give --size and --resize.")
    if out is None:
        out = np.empty((height, width, len(channels)), np.uint8)
    source, (left, top, right, bottom) = framing.place(*photo.size)
    box, size = photo.in_image(source), (right - left, bottom - top)
    pixels = _by_backend(resizer, photo, framing, box, size) if resizer else None
    if pixels is None or photo.profile or channels == "L":
        image = _by_pillow(photo, framing, box, size) if pixels is None else Image.fromarray(pixels)
        image = in_srgb(image, photo.profile)
        pixels = np.atleast_3d(np.asarray(image.convert("L") if channels == "L" else image))
    if size != (width, height):
        fill = framing.fill[::-1] if channels == "BGR" else framing.fill
        out[...] = round(sum(fill) / len(fill)) if channels == "L" else fill
    out[top:bottom, left:right] = pixels[..., ::-1] if channels == "BGR" else pixels
    return out


def _by_backend(
    resizer: Resizer, photo: Upright, framing: Framing, box: Box, size: Size
) -> Array | None:
    """None for the unusual photos and framings, which are left to Pillow."""
    pixels = photo.pixels
    if isinstance(pixels, np.ndarray):
        (height, width), is_rgb = pixels.shape[:2], pixels.shape[2:] == (3,)
    else:
        (width, height), is_rgb = pixels.size, pixels.mode == "RGB"
    is_plain = framing.filter in FILTERS and framing.resize not in ("square", "cutout", "thumbnail")
    # Pillow resizes down first if that saves much work, which rounds in another way.
    goes_across_first = height - size[1] <= max(2 * (width - size[0]), 0)
    if not (is_rgb and is_plain and goes_across_first) or max(width, height) > _MOST_COPIED_SIDE:
        return None
    if size == (width, height) and box == (0, 0, *size):
        return np.asarray(pixels)
    across = axis_weights(framing.filter, width, box[0], box[2], size[0])
    down = axis_weights(framing.filter, height, box[1], box[3], size[1])
    return resizer(np.asarray(pixels), across, down)


def _by_pillow(photo: Upright, framing: Framing, box: Box, size: Size) -> Image.Image:
    image = photo.image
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
