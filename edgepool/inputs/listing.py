"""Finds the photos that a folder, glob, list file or archive stands for."""

import glob
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgepool.inputs import archives
from edgepool.inputs.source import file_version, unreadable
from edgepool.inputs.text_files import open_text
from edgepool.ops.errors import InputError

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
LIST_SUFFIXES = (".txt", ".lst", ".list")
_SAMPLED_NAMES = 20
_LITTER = frozenset(
    [
        "thumbs.db",
        "ehthumbs.db",
        "desktop.ini",
        "icon\r",
        "__macosx",
        "@eadir",
        "#recycle",
        "$recycle.bin",
        "system volume information",
        "lost+found",
    ]
)


class Found(NamedTuple):
    """A file. `place` is where it lies in the archive at `path`, if that is one."""

    id: str
    path: str
    place: int | None = None
    size: int = 0
    version: bytes = b""
    is_photo: bool = True


class Listing(NamedTuple):
    """`root` is what the ids are relative to."""

    root: str
    files: Iterator[Found]
    needs_sorting: bool


def is_photo(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def is_pattern(path: Path) -> bool:
    return glob.escape(str(path)) != str(path) and not path.exists()


def matching(pattern: Path) -> list[Path]:
    if not (matches := sorted(glob.glob(str(pattern), recursive=True))):
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return [Path(match) for match in matches]


def listing(path: Path) -> Listing:
    if is_pattern(path):
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        return Listing(str(root), _matches(path, root), True)
    if path.is_dir():
        return Listing(str(path), _walk(str(path), "", frozenset()), True)
    if archives.is_archive(path):
        return Listing(str(path), _archived(path), False)
    if path.suffix.lower() in LIST_SUFFIXES and _names_photos(path):
        return Listing(str(path), _listed(path), False)
    return Listing(str(path.parent), iter([_file(path.name, str(path))]), False)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _file(id: str, path: str, is_listed: bool = False) -> Found:
    """A photo that cannot be read is still a row, which fails when its turn comes."""
    if not (is_listed or is_photo(path)):
        return Found(id, path, is_photo=False)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return Found(id, path)
    return Found(id, path, None, status.st_size, file_version(status), stat.S_ISREG(status.st_mode))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[Found]:
    """Follows links, except those back to a folder `above`."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_litter(entry.name):
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
                else:
                    yield _file(prefix + entry.name, entry.path)
    except OSError as error:
        raise unreadable(folder, error) from None


def _matches(pattern: Path, root: Path) -> Iterator[Found]:
    for match in glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True):
        if any(map(_is_litter, Path(match).parts)):
            continue
        if not (path := root / match).is_dir():
            yield _file(match, str(path))
        elif "**" not in pattern.parts:
            yield from _walk(str(path), f"{match}/", frozenset())


def _archived(path: Path) -> Iterator[Found]:
    for name, place, size, version in archives.members(path):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not any(_is_litter(part) for part in parts if part != ".."):
            wanted = place is not None and is_photo(name)
            yield Found("/".join(parts), str(path), place, size, version, wanted)


def _names(path: Path) -> Iterator[str]:
    with open_text(path) as lines:
        for line in lines:
            if (name := line.strip().strip('"')) and not name.startswith("# "):
                yield name


def _names_photos(path: Path) -> bool:
    """A shell's `folder/*` also brings in the notes that lie among the photos."""
    first = itertools.islice(_names(path), _SAMPLED_NAMES)
    return any(is_photo(name) or os.path.isfile(_located(name, path)) for name in first)


def _located(name: str, list_file: Path) -> str:
    """A relative path starts from the list's folder or, if nothing is there, from the current."""
    beside = os.path.join(list_file.parent, os.path.expanduser(name))
    return beside if os.path.exists(beside) else name


def _listed(path: Path) -> Iterator[Found]:
    return (_file(name, _located(name, path), is_listed=True) for name in _names(path))
