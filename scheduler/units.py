"""Sizes and lengths of time, as people write and read them."""

import datetime
import re

from edgepool.ops.errors import InputError

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_size(text: str) -> int:
    """Bytes, from text such as 512M, 1.5G or 64MiB."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*) ?([kmgt]?)(i?b)?", text.strip().lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 2**16:
        raise InputError(f"--memory is written like 512M or 2G, from 64K up, not {text!r}.")
    return size


def megabytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MB"


def per_second(rate: float) -> str:
    """A slow rate keeps two digits, so that it does not read 0."""
    return f"{rate:.2g}" if rate < 1 else f"{rate:,.1f}"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))
