"""Pictures of what was found: a photo with its boxes or its mask, and the mask itself."""

import colorsys
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgepool.ops.compiler.tensor import Array

_GOLDEN_RATIO = 0.618034
_COLOURS = [
    tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.7, 1))
    for index in range(256)
]
"""Bright enough to carry black text. Classes with close indices get distant hues."""

_PALETTE = bytes([0, 0, 0, *(part for colour in _COLOURS[1:-1] for part in colour), 255, 255, 255])
_MOST_JPEG_SIDE, _MOST_CHARACTERS = 65500, 40


def mask_file(mask: Array) -> bytes:
    """A PNG whose values are the classes. In 8 bits it has a palette, so that they can be seen."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(_PALETTE)
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def with_boxes(photo: Image.Image, objects: Array, labels: Sequence[str]) -> bytes:
    """A JPEG. The best object is drawn last, so nothing covers its name."""
    photo = photo.convert("RGB")
    pen, width = ImageDraw.Draw(photo), max(round(sum(photo.size) / 500), 1)
    font = ImageFont.load_default(max(7 * width, 11))
    for number, score, left, top, right, bottom in objects[::-1].tolist():
        index = int(number)
        colour = _COLOURS[index % len(_COLOURS)]
        pen.rectangle((left, top, right, bottom), outline=colour, width=width)
        name = " ".join(labels[index].split()) if 0 <= index < len(labels) else str(index)
        text = f" {name[:_MOST_CHARACTERS]} {score:.2f} "
        across, down = font.getlength(text), font.getbbox("Ag")[3] + width
        x, y = max(min(left, photo.width - across), 0), max(top - down, 0)
        pen.rectangle((x, y, x + across, y + down), colour)
        pen.text((x, y), text, "black", font)
    return _jpeg(photo)


def with_mask(photo: Image.Image, png: bytes) -> bytes:
    """A JPEG. Class 0 is usually the background, so it gets no tint."""
    mask = np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]))
    tints = Image.fromarray(mask.astype(np.uint8))
    tints.putpalette(_PALETTE)
    is_tinted = (mask > 0) & (mask < np.iinfo(mask.dtype).max)
    photo = photo.convert("RGB")
    photo.paste(tints.convert("RGB"), mask=Image.fromarray(is_tinted * np.uint8(128)))
    return _jpeg(photo)


def _jpeg(photo: Image.Image) -> bytes:
    photo.thumbnail((_MOST_JPEG_SIDE, _MOST_JPEG_SIDE))
    photo.save(file := io.BytesIO(), "JPEG", quality=88, comment=b"")
    return file.getvalue()
