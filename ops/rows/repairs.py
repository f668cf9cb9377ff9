"""Files that Pillow refuses although they hold every pixel."""

import io
import re

from PIL import Image, PngImagePlugin

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_JPEG_START, _JPEG_END, _SCAN = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
"""Any but a restart marker, which lies within a scan."""

_NOISE = bytes(range(1, 255, 3))
_FALSE_ENDING = _NOISE + b"".join(bytes([0xFF, 0xD0 + n]) + _NOISE for n in range(8))
"""Coded data, with every restart marker that a decoder may be waiting for."""

PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20  # It bounds colour profiles too, and some are large.


def repaired(content: bytes) -> bytes | None:
    """The same photo in a form that Pillow takes, or None if there is no such form."""
    if content.startswith(_PNG_SIGNATURE):
        return _without_text(content)
    return _with_its_end(content) if content.startswith(_JPEG_START) else None


def _without_text(png: bytes) -> bytes | None:
    """Editors leave histories of a hundred megabytes in a PNG's text chunks."""
    kept, start = bytearray(_PNG_SIGNATURE), len(_PNG_SIGNATURE)
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_TEXTS:
            kept += png[start:end]
        start = end
    return bytes(kept) if len(kept) < len(png) else None


def _with_its_end(jpeg: bytes) -> bytes | None:
    """Some phones leave out the end marker, and may put a video in its place.

    libjpeg makes up the data that is missing, so a JPEG is whole if what follows changes nothing.
    """
    try:
        scans = jpeg[: _end_of_scans(jpeg)]
        is_whole = _preview(scans + _JPEG_END) == _preview(scans + _FALSE_ENDING + _JPEG_END)
    except (OSError, IndexError, ValueError, EOFError):
        return None
    return scans + _JPEG_END if is_whole else None


def _preview(jpeg: bytes) -> bytes:
    """At full size, so that every coefficient counts, unless that would take much memory."""
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        image.draft(None, (2048, 2048))
        return image.tobytes()


def _end_of_scans(jpeg: bytes) -> int:
    """Where the scan ends that sends the last bit of the last coefficients."""
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        missing, at = 64 * len(image.getbands()), len(_JPEG_START)
    while marker := _MARKER.search(jpeg, at):
        if missing <= 0:
            return marker.start()
        at = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
        if marker[0] == _SCAN:
            components, (first, last, bits) = jpeg[marker.end() + 2], jpeg[at - 3 : at]
            missing -= 0 if bits & 0xF else components * (last - first + 1)
    if missing > 0:
        raise EOFError
    return len(jpeg)
