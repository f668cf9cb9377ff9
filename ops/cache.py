"""Files that can be made again, kept under EDGEPOOL_CACHE or the platform's cache folder."""

import contextlib
import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path

from edgepool.ops.files import atomic_write

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("EDGEPOOL_CACHE") or user_cache_path("edgepool"))


def read_entry(name: Path) -> bytes | None:
    """None if the entry is missing, or was damaged, as by a power cut while it was written."""
    try:
        stored = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_entry(name: Path, content: bytes) -> None:
    """Others see the whole entry or none. A cache that cannot be written only costs time."""
    path = cache_folder() / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
