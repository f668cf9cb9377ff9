"""Any kind of pixel to 8-bit sRGB or grey, with transparency on white."""

import functools
import io
import re
import struct
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from edgepool.ops.errors import RowError
from edgepool.ops.rows.tiff import is_deep, scaled_image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_SRGB_TOLERANCE = 2
"""The many profiles that are called sRGB differ from one another by up to this many levels."""

_NCLX = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
"""The box in which HEIC and AVIF name their primaries and transfer curve, by H.273's codes."""

_HEADER_BYTES, _PQ = 2**16, 16
_WIDE_PRIMARIES = {
    9: ((0.67348, 0.27904, -0.00194), (0.16566, 0.67534, 0.02998), (0.12505, 0.04561, 0.79684)),
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),
}
"""The red, green and blue of BT.2020 and of Display P3, as an ICC profile has them: XYZ at D50."""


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


def nclx_profile(content: bytes) -> bytes | None:
    """An ICC profile for a HEIC or AVIF file that has none, if its codes name wide colour."""
    if not (codes := _NCLX.search(content, 0, _HEADER_BYTES)):
        return None
    if ord(codes[2]) == _PQ:
        raise RowError("The photo is HDR with the PQ curve, which is not read. Save it as SDR.")
    return _with_primaries(ord(codes[1])) if ord(codes[1]) in _WIDE_PRIMARIES else None


@functools.cache
def _with_primaries(code: int) -> bytes:
    """sRGB's profile, with other primaries."""
    from PIL import ImageCms

    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _WIDE_PRIMARIES[code], strict=True):
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(x * 2**16) for x in xyz))
    return bytes(profile)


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
