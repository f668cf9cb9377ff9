"""Writes a file so that others see all of it or none, even after a power cut."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(
    path: Path, mode: int = 0o666, durable: bool = True, exclusive: bool = False
) -> Iterator[BinaryIO]:
    """The file gets its name once the block has ended without an error.

    A file that is not `durable` is not synced to the disk. A caller that is the `exclusive` writer
    of the path always uses one temporary name, so it replaces what a killed writer left there.
    """
    partial = path.with_name(f".{path.name}.{'writing' if exclusive else secrets.token_hex(4)}")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", 2**18, opener=lambda p, flags: os.open(p, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
