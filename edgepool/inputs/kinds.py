"""Tells what kind of input a job has."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from edgepool.inputs import archives, listing
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.pipes import STDIN, rereadable
from edgepool.inputs.source import NoRows, Source, unreadable
from edgepool.inputs.tables.opening import TABLE_SUFFIXES
from edgepool.ops.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
Kind = Literal["photos", "sound", "text", "tables", "arrays"]

_ARRAY_SUFFIXES = (".npy", ".npz")
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save the sheet as 'CSV UTF-8'"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst"), "decompress it first"),
    **dict.fromkeys((".docx", ".pdf"), "save its text as a .txt file"),
    ".json": "write one JSON object on each line, in a .jsonl file",
}


def input_kind(paths: Sequence[Path], takes: Callable[[Kind], bool]) -> Kind:
    """`takes` says whether the model looks like one for photos, or for text.

    Videos count as photos, or as sound if the model is not one for photos.
    """
    kinds = {_kind(path, takes): path for path in paths}
    if len(kinds) == 1:
        return next(iter(kinds))
    if "sound" in kinds:
        return "sound"
    if any(listing.has_frames(path.name) for path in paths):
        return "photos"  # A shell's `folder/*` brings in whatever lies among the photos.
    found = " and ".join(f"{kind} ({path})" for kind, path in kinds.items())
    raise InputError(f"A job takes one kind of input, but here are {found}.")


def checked_paths(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Patterns that match arrays, tables or archives are spelled out. Photos may be millions."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not given or not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise InputError("Give the inputs as paths, or as a dict of arrays by the model's names.")
    paths = []
    whole = (*_ARRAY_SUFFIXES, *TABLE_SUFFIXES, *archives.SUFFIXES, *listing.LIST_SUFFIXES)
    for path in (STDIN if path == "-" else Path(os.path.expanduser(path)) for path in given):
        if not listing.is_pattern(path):
            try:
                paths.append(rereadable(path))
            except OSError as error:
                raise unreadable(path, error) from None
        elif path.name.lower().endswith(whole):
            paths += listing.matching(path)
        else:
            paths.append(path)
    return paths


def _kind(path: Path, takes: Callable[[Kind], bool]) -> Kind:
    suffix, is_many = path.suffix.lower(), listing.is_many(path)
    if is_many and takes("text"):
        return "text"
    if not takes("photos") and _has_sound(path):
        return "sound"
    if is_many or listing.is_photo(path.name) or archives.is_archive(path):
        return "photos"
    if suffix in _ARRAY_SUFFIXES:
        return "arrays"
    if suffix not in TABLE_SUFFIXES and takes("photos"):
        return "photos"
    if suffix in _UNREAD:
        raise InputError(f"Cannot read {path}: {_UNREAD[suffix]}.")
    return "text" if takes("text") else "tables"


def _has_sound(path: Path) -> bool:
    """A folder is listed only as far as its first recording."""
    if listing.is_many(path) or path.suffix.lower() in listing.LIST_SUFFIXES:
        has_photo = has_video = False
        for found in listing.listing(path, takes=lambda _: False).files:
            if found.id.lower().endswith(listing.SOUND_SUFFIXES):
                return True
            has_photo |= listing.is_photo(found.id)
            has_video |= listing.is_video(found.id)
        return has_video and not has_photo  # A clip among photos does not make them sound.
    return listing.has_sound(path.suffix)


def check_count(source: Source, paths: Sequence[Path]) -> None:
    if source.count:
        return
    where = ", ".join(map(str, paths[:3])) or "the input"
    if not isinstance(source, PhotoSource):
        raise NoRows(f"There are no rows in {where}.")
    skipped = f", only {n} other files" if (n := source.notes["skipped"]) else ""
    raise NoRows(
        f"There are no rows in {where}: no JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF or video"
        f"{skipped}. Arrays, tables and archives are named as files, as in folder/*.npy."
    )
