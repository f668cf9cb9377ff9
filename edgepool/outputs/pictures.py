"""Saves the pictures of `--draw` and `--masks`, under names that are made from users' ids.

Each file holds a mark of its id. A file without that mark is never replaced, so inputs are safe,
and two ids stay apart even on a disk that ignores case, or in two runs.
"""

import collections
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from edgepool.ops.errors import Error, InputError
from edgepool.ops.files import atomic_write
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.children import flattened
from edgepool.ops.rows.findings import DRAWN, MASK
from edgepool.ops.rows.pipeline import ResultForm

_SUFFIXES = {DRAWN: ".jpg", MASK: ".png"}
_ODD = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
_MOST_PART_BYTES, _MOST_ID_BYTES, _SHOWN_CHARACTERS = 200, 1000, 40
_JFIF_BYTES, _IHDR_BYTES, _MARKED_BYTES = 20, 33, 128


def check_folders(form: ResultForm, inputs: Iterable[Path]) -> None:
    """Pictures among the inputs would be taken for inputs by the next run."""
    for _, name in form.pictures:
        folder = Path(os.path.realpath(name))
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"Cannot write pictures in {nearest}. Choose another folder.")
        for path in inputs:
            real = Path(os.path.realpath(path))
            if real.is_relative_to(folder) or folder.is_relative_to(real):
                raise InputError(
                    f"The pictures in {name} would mix with the input {path}. "
                    "Choose a folder that is apart from the inputs."
                )


def saving_pictures(
    form: ResultForm, ids: Iterable[str | int] | None, batches: Iterable[Batch], first: int = 0
) -> Iterator[Batch]:
    """Hands a batch on once its pictures are on the disk, so a saved row never lacks them.

    Rows without ids are numbered from `first`.
    """
    names = list(map(str, ids or ())) if form.pictures else []
    stems = collections.Counter(_stem(id).casefold() for id in set(names))
    for batch in batches:
        for column, folder in (x for x in form.pictures if x[0] in batch.columns):
            flat = batch
            if form.keys:
                columns = {**form.visible(batch).columns, column: batch.columns[column]}
                flat = flattened(batch.with_columns(columns), (column, *form.keys))
            for position, row in enumerate(flat.rows.tolist()):
                id = names[row] if names else str(first + row)
                frame = f"/{flat.columns[form.keys[0]][position]:06}" if form.keys else ""
                is_plain = _is_plain(id) and stems[_stem(id).casefold()] < 2
                _save(Path(folder), id, is_plain, frame, column, flat.columns[column][position])
        yield batch


def _save(folder: Path, id: str, is_plain: bool, frame: str, column: str, content: bytes) -> None:
    digest = hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()[:16]
    mark = f"edgepool {digest}".encode()
    shown = _ODD.sub("_", id)[-_SHOWN_CHARACTERS:].lstrip(".")
    stems: Sequence[str] = [*[_stem(id)] * is_plain, f"{shown}~{digest}"]
    paths = [folder / f"{stem}{frame}{_SUFFIXES[column]}" for stem in stems]
    try:
        if (path := next((x for x in paths if _is_free(folder, x, mark)), None)) is None:
            raise Error(f"{paths[-1]} is in the way of a picture. Move it, and run again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_marked(content, column, mark))
    except OSError as error:
        raise Error(
            f"Cannot write the picture of {id!r:.80} in {folder}: {error.strerror or error}. "
            "Mend that, and run the same command to go on."
        ) from None


def _stem(id: str) -> str:
    return id.removesuffix(PurePosixPath(id).suffix)


def _is_plain(id: str) -> bool:
    """Whether the id is a path that leads only down, and that any disk can hold."""
    parts = id.split("/")
    if any(not part or part.startswith(".") or _ODD.search(part) for part in parts):
        return False
    sizes = [len(part.encode()) for part in parts]
    return max(sizes) <= _MOST_PART_BYTES and sum(sizes) + len(sizes) <= _MOST_ID_BYTES


def _is_free(folder: Path, path: Path, mark: bytes) -> bool:
    """A link is never followed, since it may lead out of the folder."""
    for step in (folder / parent for parent in path.relative_to(folder).parents[:-1]):
        if step.is_symlink() or (step.exists() and not step.is_dir()):
            return False
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(_MARKED_BYTES)


def _marked(content: bytes, column: str, mark: bytes) -> bytes:
    """With the mark as a comment after the file's header."""
    if column == DRAWN:
        at, comment = _JFIF_BYTES, b"\xff\xfe" + (len(mark) + 2).to_bytes(2) + mark
    else:
        chunk = b"tEXtComment\0" + mark
        at = _IHDR_BYTES
        comment = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return content[:at] + comment + content[at:]
