"""Files that can be made again, kept under EDGEPOOL_CACHE or the platform's cache folder.

The first part of an entry's name is its area. Each area is bounded apart from the others.
"""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from edgepool.ops.files import atomic_write

MODELS = "mapped-models"
"""The area with a folder for each model. Those that were used longest ago go first."""

MODEL_BYTES, OTHER_BYTES = 2**32, 2**28
_MOST_MODELS, _MOST_OTHERS = 256, 8192
_DIGEST_BYTES = 32
_room: dict[Path, int] = {}
"""How much this process may add to each area before it measures that again."""


def cache_folder() -> Path:
    if named := os.environ.get("EDGEPOOL_CACHE"):
        return Path(named)
    from platformdirs import user_cache_path

    return user_cache_path("edgepool")


def code_digest(folder: Path) -> str:
    """Covers a package's source, so that no release reads what another has derived."""
    digest = hashlib.sha256()
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    for path in sorted(path for path in paths if path.endswith(".py")):
        with open(path, "rb", 0) as source:
            digest.update(source.read() + b"\0")
    return digest.hexdigest()


RELEASE = code_digest(Path(__file__).parent)
"""Taken as the code is imported, since an upgrade may replace the files under a running process."""


def read_entry(name: Path) -> bytes | None:
    """None if the entry is missing, or was damaged, as by a power cut while it was written."""
    try:
        with open(cache_folder() / name, "rb", 0) as file:
            stored = file.read()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if _digest(name, content) == digest else None


def write_entry(name: Path, content: bytes) -> None:
    """Others see the whole entry or none. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        if make_room(name, len(content)):
            with atomic_write(cache_folder() / name, durable=False) as file:
                file.write(_digest(name, content) + content)


def _digest(name: Path, content: bytes) -> bytes:
    return hashlib.sha256(os.fsencode("/".join(name.parts[-2:])) + b"\0" + content).digest()


def make_room(name: Path, nbytes: int) -> bool:
    """Makes an entry's folder, and removes old entries of its area. False if it cannot fit."""
    path = (folder := cache_folder()) / name
    area = folder / path.relative_to(folder).parts[0]  # It raises for a path outside the cache.
    path.parent.mkdir(parents=True, exist_ok=True)
    nbytes += 2**12
    if _room.get(area, 0) < nbytes:
        _room[area] = _trimmed(area, nbytes, path.parent)
    fits = _room[area] >= nbytes
    _room[area] -= nbytes * fits
    return fits


def _trimmed(area: Path, wanted: int, kept: Path) -> int:
    """An area also keeps to a quarter of what the disk has for it. Gives the room that it has."""
    is_models = area.name == MODELS
    sizes: dict[str, int] = {}
    used: dict[str, float] = {}
    for folder, _, files in os.walk(area):
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                unit = folder if is_models and folder != str(area) else f"{folder}/{file}"
                used[unit] = used.get(unit) or os.lstat(unit).st_mtime
                sizes[unit] = sizes.get(unit, 0) + 512 * os.lstat(f"{folder}/{file}").st_blocks
    total = sum(sizes.values())
    limit, most = (MODEL_BYTES, _MOST_MODELS) if is_models else (OTHER_BYTES, _MOST_OTHERS)
    limit = min(limit, (shutil.disk_usage(area).free + total) // 4)
    if sizes.pop(str(kept), 0) + wanted > limit:
        return 0
    spare = limit // 64
    for unit in sorted(sizes, key=used.__getitem__):
        if total + wanted + spare <= limit and len(sizes) < most:
            break
        with contextlib.suppress(OSError):
            shutil.rmtree(unit) if os.path.isdir(unit) else os.unlink(unit)
        total -= sizes.pop(unit)
    return min(limit - total, wanted + spare)
