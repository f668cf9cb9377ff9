"""Tells whether a file ends before its own headers say it should, which FFmpeg does not report."""

import re
from typing import BinaryIO, Literal

_HEAD_BYTES, _LARGEST_OGG_PAGE = 256, 65_307
_SLACK_BYTES = 64
"""Some programs count a header twice, or leave out a byte of padding."""

_SIZE_FIELDS: dict[bytes, tuple[slice, Literal["little", "big"]]] = {
    b"RIFF": (slice(4, 8), "little"),  # WAV and AVI
    b"RF64": (slice(20, 28), "little"),
    b"riff": (slice(16, 24), "little"),  # Wave64
    b"FORM": (slice(4, 8), "big"),  # AIFF
}
_UNKNOWN_SIZES = range(0x7F00_0000, 0x8001_0000), range(0xFFFF_0000, 2**32), range(2**55, 2**64)
"""What programs state when they write to a pipe, and so cannot know."""

_MATROSKA_SEGMENT = re.compile(rb"\x1a\x45\xdf\xa3.*?\x18\x53\x80\x67\x01(.{7})", re.DOTALL)
_MP3_SIZE = re.compile(rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_OGG_HEADER_BYTES = 27


def is_truncated(path: str) -> bool:
    """False for formats that do not tell, such as a transport stream."""
    with open(path, "rb") as file:
        head, size = file.read(_HEAD_BYTES), file.seek(0, 2)
        if head.startswith(b"OggS"):
            file.seek(max(size - _LARGEST_OGG_PAGE, 0))
            return _ends_within_a_page(file.read())
        stated = _stated_size(file, head)
    return stated > size + _SLACK_BYTES and not any(stated in x for x in _UNKNOWN_SIZES)


def _stated_size(file: BinaryIO, head: bytes) -> int:
    """It may leave out the first headers and any tags. 0 if the file states none."""
    if head[:4] in _SIZE_FIELDS:
        field, order = _SIZE_FIELDS[head[:4]]
        return int.from_bytes(head[field], order)
    if head.startswith(b"ID3"):
        file.seek(10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])))
        head = file.read(_HEAD_BYTES)
    match = _MATROSKA_SEGMENT.match(head) or _MP3_SIZE.match(head)
    return int.from_bytes(match[1]) if match else 0


def _ends_within_a_page(tail: bytes) -> bool:
    """A page's header ends with a count, and so many bytes after it sum to the page's length.

    The flag that marks the last page says nothing, since voice messages and broadcasts lack it.
    """
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if len(page) < _OGG_HEADER_BYTES:
        return True
    start = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) < start + sum(page[_OGG_HEADER_BYTES:start])
