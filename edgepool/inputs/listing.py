"""Finds the photos, videos or recordings that a folder, glob, list file or archive stands for."""

import glob
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from edgepool.inputs import archives
from edgepool.inputs.source import file_version
from edgepool.inputs.text_files import bounded_line, open_text
from edgepool.inputs.walking import is_litter, split_pattern, walk
from edgepool.ops.errors import InputError, RowError

_SUFFIXES_IN_FORMAT_1 = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
PHOTO_SUFFIXES = (*_SUFFIXES_IN_FORMAT_1, ".heic", ".heif", ".hif", ".avif")
VIDEO_SUFFIXES: tuple[str, ...] = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts")
VIDEO_SUFFIXES += (".m2ts", ".mpg", ".mpeg", ".3gp", ".flv", ".wmv")
SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff")
LIST_SUFFIXES = (".txt", ".lst", ".list")
_JOURNAL_SUFFIX = ".resume"
_SAMPLED_NAMES, _MAX_NAME_CHARACTERS = 20, 2**16
_COARSE_CLOCK_NS = 10**7
"""FAT, exFAT and sshfs keep times no finer than this, and renumber their inodes at each mount."""

Takes = Callable[[str], bool]


class Found(NamedTuple):
    """A file. `place` is where it lies in the archive at `path`, if that is one.

    `version` changes when the file does, and `inode` tells it from others with the same version.
    """

    id: str
    path: str
    place: int | None = None
    size: int = 0
    version: bytes = b""
    is_row: bool = True
    inode: bytes = b""

    def check_ordinary(self) -> None:
        """Opening a pipe or a device could wait for ever."""
        if self.version and not self.size:
            raise RowError("The file is empty, or is not an ordinary file.")


class Listing(NamedTuple):
    """`root` is what the ids are relative to."""

    root: str
    files: Iterator[Found]
    needs_sorting: bool


def is_photo(name: str) -> bool:
    return name.lower().endswith(PHOTO_SUFFIXES)


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_frames(name: str) -> bool:
    return is_photo(name) or is_video(name)


def has_sound(name: str) -> bool:
    return name.lower().endswith(SOUND_SUFFIXES) or is_video(name)


def is_pattern(path: Path) -> bool:
    return glob.escape(str(path)) != str(path) and not os.path.exists(path)


def is_many(path: Path) -> bool:
    return is_pattern(path) or path.is_dir()


def matching(pattern: Path) -> list[Path]:
    root, parts = split_pattern(pattern)
    if not (matches := sorted(path for _, path in walk(root, parts))):
        raise InputError(f"No file matches {pattern}. Check the pattern.")
    return [Path(match) for match in matches]


def listing(path: Path, repeats: bool = False, takes: Takes = is_photo) -> Listing:
    """With `repeats`, a folder is listed again under each link that leads to it from outside.

    `takes` says by its name whether a file is a row. Of an archive, only photos ever are.
    """
    if is_many(path):
        root, parts = split_pattern(path)
        files = (_file(id, at, False, takes) for id, at in walk(root, parts, repeats))
        return Listing(str(root), files, True)
    if archives.is_archive(path):
        return Listing(str(path), _archived(path, takes), False)
    if _is_list(path):
        return Listing(str(path), _listed(path), False)
    is_meant = not (is_litter(path.name) or path.suffix == _JOURNAL_SUFFIX)
    found = _file(path.name, str(path), is_meant, takes)
    return Listing(str(path.parent), iter([found]), False)


def listing_in_format_1(path: Path) -> Listing:
    """The rows that a journal of format 1 counted: fewer kinds of file, and links' repeats."""
    whole, is_list = listing(path, repeats=True), _is_list(path)

    def was_row(found: Found) -> bool:
        is_known = found.id.lower().endswith(_SUFFIXES_IN_FORMAT_1)
        return (is_list or is_known) and (not found.version or os.path.isfile(found.path))

    return whole._replace(files=filter(was_row, whole.files))


def _file(id: str, path: str, is_named: bool = False, takes: Takes = is_photo) -> Found:
    """A photo or a named file that cannot be read is still a row, which fails in its turn."""
    if not (is_named or takes(path)):
        return Found(id, path, is_row=False)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return Found(id, path)
    inode = status.st_ino if status.st_ctime_ns % _COARSE_CLOCK_NS else 0
    is_row = is_named or stat.S_ISREG(status.st_mode)
    return Found(id, path, None, status.st_size, file_version(status), is_row, b"%d" % inode)


def _archived(path: Path, takes: Takes) -> Iterator[Found]:
    for name, place, size, version in archives.members(path):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not any(is_litter(part) for part in parts if part != ".."):
            wanted = place is not None and is_photo(name) and takes(name)
            yield Found("/".join(parts), str(path), place, size, version, wanted)


def _names(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while line := bounded_line(file, path, _MAX_NAME_CHARACTERS, "Put one name on each line."):
            if (name := line.strip().strip('"')) and not name.startswith("# "):
                yield name


def _is_list(path: Path) -> bool:
    """A shell's `folder/*` also brings in the notes that lie among the photos."""
    if path.suffix.lower() not in LIST_SUFFIXES or not path.is_file():
        return False
    first = itertools.islice(_names(path), _SAMPLED_NAMES)
    return any(
        has_frames(name) or has_sound(name) or os.path.isfile(_located(name, path))
        for name in first
    )


def _located(name: str, list_file: Path) -> str:
    """A relative path starts from the list's folder or, if nothing is there, from the current."""
    beside = os.path.join(list_file.parent, os.path.expanduser(name))
    return beside if os.path.exists(beside) else name


def _listed(path: Path) -> Iterator[Found]:
    return (_file(name, _located(name, path), is_named=True) for name in _names(path))
