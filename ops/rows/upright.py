"""A file's bytes to the image that a viewer shows: upright, in 8 bits, and on white."""

import functools
import io
import math
import re
import warnings
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows import repairs, tiff
from edgepool.ops.rows.colours import eight_bit, nclx_profile, rgb_profile
from edgepool.ops.rows.framing import Box, Framing, Size

MAX_JPEG_PIXELS = 260_000_000
MAX_DECODED_PIXELS = 120_000_000
"""A large JPEG is decoded at a fraction of its size, so it may be larger than this."""

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_KNOWN_START = re.compile(rb"\xff\xd8\xff|\x89PNG|....ftyp(hei|avi|mif)", re.DOTALL)
_DRAFT_MARGIN = 2
"""A JPEG's own downscaling hardly filters, so at least this factor is left to the real resize."""

_DECODER_BYTES_A_PIXEL = 12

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


class Upright(NamedTuple):
    """Pixels in RGB or grey, which may be a reduced copy of a photo of `size`.

    `extent` is the box that the photo fills in it. Reducing rounds the size up, so the outer rows
    and columns may be only partly the photo's. `profile` is an ICC profile yet to be applied.
    """

    pixels: Image.Image | Array
    size: Size
    extent: Box
    profile: bytes | None = None

    @property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels) if isinstance(self.pixels, np.ndarray) else self.pixels

    def in_image(self, box: Box) -> Box:
        """Where a box of the full-size photo lies in `pixels`."""
        left, top, right, bottom = self.extent
        x0, x1 = (min(left + x * (right - left) / self.size[0], right) for x in box[::2])
        y0, y1 = (min(top + y * (bottom - top) / self.size[1], bottom) for y in box[1::2])
        return x0, y0, x1, y1


def read_upright(content: bytes | Array, framing: Framing | None = None) -> Upright:
    """From a file or a frame. With a `framing`, a JPEG is decoded no larger than that needs."""
    if isinstance(content, np.ndarray):
        height, width = content.shape[:2]
        return Upright(content, (width, height), (0, 0, width, height))
    try:
        try:
            return _upright(content, framing)
        except (OSError, ValueError):
            if (repaired := repairs.repaired(content)) is None:
                raise
            return _upright(repaired, framing)
    except (RowError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise RowError(_unidentified(content)) from None
    except Exception as error:  # Damaged files make Pillow's parsers raise nearly anything.
        cause = str(error).strip() or type(error).__name__
    _check_memory(content)
    raise RowError(f"The photo is damaged: {cause}")


def differs_from_format_1(file: BinaryIO, framing: Framing | None) -> bool:
    """Whether, by its header, the photo may have other pixels than a journal of format 1 saw."""
    try:
        image = _open_header(file)
    except Exception:  # As in `read_upright`.
        return True
    if rgb_profile(image) or tiff.needs_bands(image) or tiff.has_own_white(image):
        return True
    sizes = image.size, image.size[::-1]
    return framing is not None and any(
        framing.place(*size) != framing.with_plain_rounding().place(*size) for size in sizes
    )


def _open_header(file: BinaryIO) -> Image.Image:
    """The image with its size, mode and metadata, but no pixels yet."""
    is_heif_or_avif = file.read(8)[4:] == b"ftyp"
    file.seek(0)
    return Image.open(file, formats=_heif_and_avif() if is_heif_or_avif else _FORMATS)


@functools.cache
def _heif_and_avif() -> tuple[str, ...]:
    """libheif turns a photo upright itself, and its plugin then clears the EXIF orientation."""
    import pi_heif

    pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return "AVIF", "HEIF"


def _opened(content: bytes) -> Image.Image:
    try:
        image = _open_header(io.BytesIO(content))
    except UnidentifiedImageError:
        if not content.startswith(tiff.SIGNATURES):
            raise
        return tiff.read_bands(content)
    if image.format in ("AVIF", "HEIF") and not image.info.get("icc_profile"):
        image.info["icc_profile"] = nclx_profile(content)
    return tiff.read_bands(content) if tiff.needs_bands(image) else image


def _upright(content: bytes, framing: Framing | None) -> Upright:
    image = _opened(content)
    width, height = image.size
    reduced = None
    if framing and framing.filter != "nearest" and framing.resize != "square":
        shrink = min(*framing.place(width, height).scale, *framing.place(height, width).scale)
        if shrink >= 2 * _DRAFT_MARGIN:
            least = _DRAFT_MARGIN / shrink
            reduced = image.draft(None, (math.ceil(width * least), math.ceil(height * least)))
    if width * height > MAX_JPEG_PIXELS or math.prod(image.size) > MAX_DECODED_PIXELS:
        raise RowError(
            f"The photo is too large: {width} x {height} pixels. The limit is "
            f"{MAX_DECODED_PIXELS // 10**6} megapixels, or {MAX_JPEG_PIXELS // 10**6} for a JPEG."
        )
    image.load()  # This turns a TIFF upright, and finds EXIF at the end of a PNG.
    orientation, profile = _orientation(image), rgb_profile(image)
    image = eight_bit(image)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if not reduced:
        return Upright(image, image.size, (0, 0, *image.size), profile)
    across, down = reduced[1][2:]
    if orientation in _SIDEWAYS:
        width, height, across, down = height, width, down, across
    left = image.width - across if orientation in _LAST_GOES_LEFT else 0
    top = image.height - down if orientation in _LAST_GOES_UP else 0
    return Upright(image, (width, height), (left, top, left + across, top + down), profile)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo whose metadata is damaged, and so do we.
        return 1


def _unidentified(content: bytes) -> str:
    if _KNOWN_START.match(content):
        return "The photo's header is damaged, or it is of a rare kind such as a 12-bit JPEG."
    cause = "not a JPEG, PNG, WebP, AVIF, HEIC, BMP or TIFF photo" if content else "empty"
    return f"The file is {cause}."


def _check_memory(content: bytes) -> None:
    """Raises `MemoryError` if the photo's decoder cannot have had the memory that it needs.

    Most decoders report a failed allocation in the same words as damage.
    """
    try:
        pixels = math.prod(_open_header(io.BytesIO(content)).size)
    except MemoryError:
        raise
    except Exception:  # libwebp allocates the whole image before it tells the size.
        is_whole = int.from_bytes(content[4:8], "little") + 8 <= len(content)
        pixels = MAX_DECODED_PIXELS if content[8:12] == b"WEBP" and is_whole else 0
    np.empty(min(pixels, MAX_JPEG_PIXELS) * _DECODER_BYTES_A_PIXEL, np.uint8)
