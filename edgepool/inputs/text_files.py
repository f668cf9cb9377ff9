"""Opens users' text files, which are UTF-8."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from edgepool.inputs.source import unreadable
from edgepool.ops.errors import InputError

MAX_LINE_CHARACTERS = 2**24
_MAX_WHOLE_BYTES = 2**27
"""For a file that is read whole. The largest tokenizers have a quarter of this."""

NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8 (in a spreadsheet, as 'CSV UTF-8')."


@contextlib.contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Stray bytes come through as surrogates, so that they spoil only the row that holds them."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
            start: bytes = file.buffer.peek()[:64]  # type: ignore[attr-defined]
            if start.count(0) > 2:  # UTF-16 is valid as UTF-8, but is half NULs.
                raise InputError(f"{path} {NOT_UTF8}")
            yield file
    except OSError as error:
        raise unreadable(path, error) from None


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def printable(text: str) -> str:
    """With stray bytes spelled out, as in caf\\xe9."""
    if is_utf8(text):
        return text
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def bounded_line(file: TextIO, path: Path, limit: int, mend: str) -> str:
    """The next line, which is empty at the end. One of more than `limit` characters is refused."""
    if len(line := file.readline(limit + 1)) > limit:
        raise InputError(
            f"{path} has a line of more than {limit:,} characters, which is the limit. {mend}"
        )
    return line


def read_text(path: Path) -> str:
    with open_text(path) as file:
        if (size := path.stat().st_size) > _MAX_WHOLE_BYTES:
            raise InputError(
                f"{path} has {size >> 20:,} MiB, and the limit for labels, a config or a "
                f"tokenizer is {_MAX_WHOLE_BYTES >> 20} MiB. Check the path."
            )
        text = file.read()
    if not is_utf8(text):
        raise InputError(f"{path} {NOT_UTF8}")
    return text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Mend it, or fetch it again.") from None
