"""TIFFs as instruments write them: many bands, deep or floating-point values, and gaps."""

import io
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS, _PHOTOMETRIC, _ORIENTATION, _BANDS, _MAX_VALUE = 258, 262, 274, 277, 281
_EXTRA_BANDS, _SAMPLE_FORMAT, _ICC_PROFILE, _NO_DATA = 338, 339, 34675, 42113
_READ_TAGS: tuple[int, ...] = (_BITS, _PHOTOMETRIC, _ORIENTATION, _MAX_VALUE, _EXTRA_BANDS)
_READ_TAGS += (_SAMPLE_FORMAT, _ICC_PROFILE, _NO_DATA)
_UNSIGNED = 1
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHAS = {1: "RGBa", 2: "RGBA"}
_MAX_BYTES = 480_000_000
_USUAL_WHITES = {1: 2, 255: 510, 4095: 4500, 65535: 131070}
"""For each, the highest value that counts as its own. Filters leave some values above white."""

_DARKEST_PEAK = 1 / 32
_HUGE = 1e30
"""Maps mark their gaps with values near the largest float, often without a tag that says so."""

_SAMPLED_VALUES = 2**16

# Packed bits have no byte order, but Pillow lists them only for little-endian files.
TiffImagePlugin.OPEN_INFO[b"MM", _BLACK_IS_ZERO, (1,), 1, (12,), ()] = "I;16", "I;12"
logging.getLogger("tifffile").disabled = True  # Its warnings name no file.
logging.getLogger("PIL.TiffImagePlugin").disabled = True


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey of more than 8 bits, which Pillow would clip at 255."""
    return image.mode[0] in "IF"


def needs_bands(image: Image.Image) -> bool:
    """Whether Pillow would show just the first band of this TIFF, or keep too few of its bits."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(_BANDS, 1) < 3:
        return False
    return tags.get(_PHOTOMETRIC) == _BLACK_IS_ZERO or _stated_white(tags) is not None


def has_own_white(image: Image.Image) -> bool:
    """Whether it is deep grey whose white may be other than 65535."""
    tags = getattr(image, "tag_v2", {})
    is_unusual = image.mode in ("I", "F") or tags.get(_BITS, (16,))[0] != 16
    return is_deep(image) and (is_unusual or _stated_white(tags) is not None)


def read_bands(content: bytes) -> Image.Image:
    """The first three bands as red, green and blue, or else the first as grey."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.nbytes > _MAX_BYTES:
            raise RowError(f"The photo is too large: its bands hold {page.nbytes >> 20} MiB.")
        try:
            if page.photometric > _RGB:
                raise NotImplementedError(f"its colours are of kind {page.photometric}")
            planes, _, height, width, bands = page.shaped
            values = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
        except (ImportError, NotImplementedError, ValueError) as error:
            if isinstance(error, ValueError) and "imagecodecs" not in str(error):
                raise
            raise RowError(f"Cannot read this TIFF's bands: {error}.") from None
        tags = {code: page.tags[code].value for code in _READ_TAGS if code in page.tags}
    values = np.moveaxis(values, 0, -1).reshape(height, width, planes * bands)
    last = np.ravel(tags.get(_EXTRA_BANDS) or 0)[-1]
    if last in _ALPHAS and values.shape[2] in (2, 4):
        colours = scaled_image(values[..., :-1], tags).convert("RGB").split()
        image = Image.merge(_ALPHAS[last], [*colours, scaled_image(values[..., -1], {})])
    else:
        image = scaled_image(values[..., : 3 if values.shape[2] >= 3 else 1], tags)
    image.info["icc_profile"] = tags.get(_ICC_PROFILE)
    image.getexif()[_ORIENTATION] = int(tags.get(_ORIENTATION, 1))
    return image


def scaled_image(values: Array, tags: Mapping[int, Any]) -> Image.Image:
    """One or three bands of any type, in 8 bits. Gaps do not set the scale, and are clipped."""
    if values.dtype == np.int32 and _BITS in tags and _is_unsigned(tags):
        values = values.view(np.uint32)  # Pillow has only a signed type of 32 bits.
    with np.errstate(over="ignore"):
        levels = values.astype(np.float32)
        no_data = np.float32(str(tags.get(_NO_DATA, "")).strip("\0 ") or "nan")
    if values.dtype.kind == "u" and values.itemsize <= 2:
        bits = int(np.ravel(tags.get(_BITS, 8 * values.itemsize))[0])
        black, white = 0.0, float(_stated_white(tags) or 2**bits - 1)
    else:
        black, white = _inferred_range(levels[(np.abs(levels) < _HUGE) & (levels != no_data)])
    np.nan_to_num(levels, copy=False, nan=black).clip(black, white, out=levels)
    levels -= black
    levels *= 255 / (white - black)
    levels += 0.5
    pixels = levels.astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow applies this tag only up to 8 bits.
        pixels = 255 - pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _is_unsigned(tags: Mapping[int, Any]) -> bool:
    return bool(np.ravel(tags.get(_SAMPLE_FORMAT, _UNSIGNED))[0] == _UNSIGNED)


def _stated_white(tags: Mapping[int, Any]) -> int | None:
    """Cameras store 10 to 14 bits in 16, and say so. Other tools store the brightest value here."""
    white = int(np.ravel(tags.get(_MAX_VALUE, 0))[0])
    return white if white in (1023, 4095, 16383) and np.ravel(tags[_BITS])[0] == 16 else None


def _inferred_range(values: Array) -> tuple[float, float]:
    """Black and white, for a type that states neither.

    A few hot pixels do not count. Values that fit none of the usual scales span their own range.
    """
    some = values[:: len(values) // _SAMPLED_VALUES + 1]
    if not some.any():
        return 0, 1
    lowest, peak = float(values.min()), float(values.max())
    most = float(np.percentile(some[some != 0], 99, method="lower"))
    peak = most if 0 < 2 * most < peak else peak
    white = next((white for white, limit in _USUAL_WHITES.items() if peak <= limit), None)
    if white and (peak >= white * _DARKEST_PEAK or lowest == peak):
        return 0, white
    black = min(lowest, 0)
    return black, peak if peak > black else black + 1
