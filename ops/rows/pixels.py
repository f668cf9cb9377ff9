"""Reads a photo as a viewer shows it: upright, in 8 bits, and on white."""

import io
import math
import warnings

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.decode import Box, Framing

MAX_JPEG_PIXELS = 260_000_000
MAX_DECODED_PIXELS = 120_000_000
"""A large JPEG is decoded at a fraction of its size, so it may be larger than this."""

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_LETTERBOX_GREY = 114
_OVERSHOOT = 2
"""Filters leave some floats above white."""

_DRAFT_MARGIN = 2
"""A JPEG's own downscaling hardly filters, so at least this factor is left to the real resize."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS, _LAST_GOES_LEFT, _LAST_GOES_UP = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below a 200-megapixel phone's photos.
warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about metadata, and name no file.


def read_pixels(content: bytes, framing: Framing, channels: str, out: Array) -> tuple[int, int]:
    """Fills `out`, and gives the width and height of the upright photo."""
    try:
        photo, size, extent = _upright(content, framing)
        photo = _eight_bit(photo)
    except RowError:
        raise
    except UnidentifiedImageError:
        cause = "not a JPEG, PNG, WebP, BMP or TIFF photo" if content else "empty"
        raise RowError(f"The file is {cause}.") from None
    except Exception as error:  # Damaged files make Pillow's parsers raise nearly anything.
        raise RowError(f"The photo is damaged: {error or type(error).__name__}") from None
    source, (left, top, right, bottom) = framing.place(*size)
    box = _within(extent, source, size)
    resample = Image.Resampling[framing.filter.upper()]
    photo = photo.resize((right - left, bottom - top), resample, box)
    if channels == "L":
        photo = photo.convert("L")
    pixels = np.atleast_3d(np.asarray(photo))
    if pixels.shape[:2] != out.shape[:2]:
        out[...] = _LETTERBOX_GREY
    out[top:bottom, left:right] = pixels[..., ::-1] if channels == "BGR" else pixels
    return size


def _upright(content: bytes, framing: Framing) -> tuple[Image.Image, tuple[int, int], Box]:
    """The photo, perhaps reduced, its full size, and the box that it fills.

    Reducing rounds the size up, so the last row and column may be only partly the photo's.
    """
    photo: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    width, height = photo.size
    shrink = min(*framing.place(width, height).scale, *framing.place(height, width).scale)
    reduced = None
    if shrink >= 2 * _DRAFT_MARGIN and framing.filter != "nearest":
        least = _DRAFT_MARGIN / shrink
        reduced = photo.draft(None, (math.ceil(width * least), math.ceil(height * least)))
    if width * height > MAX_JPEG_PIXELS or math.prod(photo.size) > MAX_DECODED_PIXELS:
        raise RowError(
            f"The photo is too large: {width} x {height} pixels. The limit is "
            f"{MAX_DECODED_PIXELS // 10**6} megapixels, or {MAX_JPEG_PIXELS // 10**6} for a JPEG."
        )
    photo.load()  # This turns a TIFF upright, and finds EXIF at the end of a PNG.
    orientation = _orientation(photo)
    if orientation in _TURNS:
        photo = photo.transpose(_TURNS[orientation])
    across, down = reduced[1][2:] if reduced else (width, height)
    if orientation in _SIDEWAYS:
        width, height, across, down = height, width, down, across
    left = photo.width - across if orientation in _LAST_GOES_LEFT else 0
    top = photo.height - down if orientation in _LAST_GOES_UP else 0
    return photo, (width, height), (left, top, left + across, top + down)


def _within(extent: Box, source: Box, size: tuple[int, int]) -> Box:
    """Where a box of the full photo lies in the reduced one."""
    left, top, right, bottom = extent
    x0, x1 = (min(left + x * (right - left) / size[0], right) for x in source[::2])
    y0, y1 = (min(top + y * (bottom - top) / size[1], bottom) for y in source[1::2])
    return x0, y0, x1, y1


def _orientation(photo: Image.Image) -> int:
    try:
        return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo whose metadata is damaged, and so do we.
        return 1


def _eight_bit(photo: Image.Image) -> Image.Image:
    """As RGB or grey."""
    if photo.mode[0] in "IF":
        tags = getattr(photo, "tag_v2", {})  # Pillow applies this tag only up to 8 bits.
        return _from_deep_grey(photo, tags.get(ExifTags.Base.PhotometricInterpretation) == 0)
    if photo.has_transparency_data:
        layer = photo.convert("RGBA")
        white = Image.new("RGB", photo.size, "white")
        white.paste(layer, mask=layer)
        return white
    if photo.mode == "CMYK" and photo.info.get("icc_profile"):
        return _from_inks(photo)
    wanted = "L" if photo.mode in ("1", "L") else "RGB"
    return photo if photo.mode == wanted else photo.convert(wanted)


def _from_deep_grey(photo: Image.Image, is_negative: bool) -> Image.Image:
    """Pillow would clip at 255. Floats and 32-bit integers state no white, so it is inferred."""
    values = np.nan_to_num(np.asarray(photo, np.float32))
    whites = {"F": (1, 255, 65535), "I": (255, 65535, 2**31)}.get(photo.mode, (65535,))
    brightest = values.max() / (_OVERSHOOT if photo.mode == "F" else 1)
    white = next((level for level in whites if brightest <= level), whites[-1])
    grey = (values * (255 / white) + 0.5).clip(0, 255).astype(np.uint8)
    if is_negative:
        grey = 255 - grey
    if "transparency" in photo.info:
        grey[values == photo.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_inks(photo: Image.Image) -> Image.Image:
    from PIL import ImageCms

    inks, screen = io.BytesIO(photo.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        converted = ImageCms.profileToProfile(photo, inks, screen, outputMode="RGB")
    except ImageCms.PyCMSError:  # Editors often leave an RGB profile on a CMYK file.
        converted = None
    return converted or photo.convert("RGB")
