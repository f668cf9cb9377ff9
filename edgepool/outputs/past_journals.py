"""Keeps a finished job's journal in the cache, so that its output can be updated later.

A job without `--update` leaves no file beside its output. The copy is found by the output's path,
size and time, so it never stands for an output that was edited or replaced.
"""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO

from edgepool.ops.cache import cache_folder, make_room
from edgepool.ops.files import atomic_write

_PRIVATE = 0o600


def store(journal: Path, output: Path) -> None:
    with contextlib.suppress(OSError), journal.open("rb") as file:
        if make_room(name := _name(output), journal.stat().st_size):
            with atomic_write(cache_folder() / name, _PRIVATE, durable=False) as copy:
                shutil.copyfileobj(file, copy)


def stored(output: Path) -> BinaryIO | None:
    try:
        return (cache_folder() / _name(output)).open("rb")
    except OSError:
        return None


def forget(output: Path) -> None:
    with contextlib.suppress(OSError):
        (cache_folder() / _name(output)).unlink()


def _name(output: Path) -> Path:
    status = output.stat()
    key = os.path.realpath(output), status.st_size, status.st_mtime_ns
    return Path("journals", hashlib.sha256(ascii(key).encode()).hexdigest())
