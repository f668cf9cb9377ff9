"""Any kind of pixel to 8-bit sRGB or grey, with transparency on white."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from edgepool.ops.rows.tiff import is_deep, scaled_image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_SRGB_TOLERANCE = 2
"""The many profiles that are called sRGB differ from one another by up to this many levels."""


def eight_bit(image: Image.Image) -> Image.Image:
    """In the mode RGB or L."""
    if is_deep(image):
        values = np.asarray(image)
        grey = scaled_image(values, getattr(image, "tag_v2", {}))
        if "transparency" in image.info:
            grey.paste(255, mask=Image.fromarray(values == image.info["transparency"]))
        return grey
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(layer, mask=layer)
        return white
    if image.mode == "CMYK" and (inks := _transform(image.info.get("icc_profile"), "CMYK")):
        return inks.apply(image)
    wanted = "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == wanted else image.convert(wanted)


def rgb_profile(image: Image.Image) -> bytes | None:
    """The image's ICC profile, if that is for RGB and shows other colours than sRGB does."""
    profile = image.info.get("icc_profile")
    is_rgb = isinstance(profile, bytes) and image.mode.startswith(("RGB", "P"))
    return profile if is_rgb and _differs_from_srgb(profile) else None


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, "RGB")
    return transform.apply(image) if transform else image


@functools.lru_cache(16)
def _differs_from_srgb(profile: bytes) -> bool:
    cube = np.moveaxis(np.mgrid[0:256:51, 0:256:51, 0:256:51], 0, -1).reshape(1, -1, 3)
    shown = in_srgb(Image.fromarray(cube.astype(np.uint8)), profile)
    return bool(np.abs(np.asarray(shown) - cube).max() > _SRGB_TOLERANCE)


@functools.lru_cache(16)
def _transform(profile: bytes | None, mode: str) -> "ImageCmsTransform | None":
    """Viewers ignore a profile that is damaged or for another mode, as editors often leave."""
    if not profile:
        return None
    from PIL import ImageCms

    srgb = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
