"""Remembers how files were cut, so that an update need not read those that it has seen."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable

import av

from edgepool.inputs.listing import Found
from edgepool.ops.cache import cache_folder
from edgepool.ops.files import atomic_write

_FORMAT = 3
"""Goes up whenever a file would be cut in another way."""

_KEEP_SECONDS = 60 * 24 * 3600


def remembered(file: Found, cutter: object, plan: Callable[[], bytes]) -> bytes:
    """A cache that cannot be read or written costs only time. A plan that raises is not kept."""
    key = _FORMAT, av.__version__, cutter, os.path.abspath(file.path), file.version, file.inode
    path = cache_folder() / "plans" / hashlib.sha256(ascii(key).encode()).hexdigest()
    with contextlib.suppress(OSError):
        os.utime(path)
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    packed = plan()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as kept:
            kept.write(hashlib.sha256(packed).digest() + packed)
    return packed


def forget_unused() -> None:
    with contextlib.suppress(OSError):
        for path in (cache_folder() / "plans").iterdir():
            if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                path.unlink()
