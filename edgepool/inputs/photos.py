"""Photos as rows. They travel as the files that they are, and the workers decode them."""

import contextlib
import functools
import hashlib
import itertools
import os
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from edgepool.inputs import archives
from edgepool.inputs.listing import Found, listing
from edgepool.inputs.source import MAX_ROW_BYTES, NO_ROWS, Source, stamp
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError, RowError
from edgepool.ops.rows.batch import Batch


class PhotoSource(Source):
    """The list of files is in a temporary database, which sorts millions in little memory."""

    def __init__(self, paths: Sequence[Path], column: str, limit: int | None) -> None:
        self._column = column
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        try:
            self._list(paths, limit)
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot list the photos: {error}. Make room in TMPDIR.") from None
        totals = self._database.execute("SELECT count(*), total(size) FROM photos").fetchone()
        self.count, self.row_bytes = totals[0], int(totals[1] / max(totals[0], 1))

    def _list(self, paths: Sequence[Path], limit: int | None) -> None:
        run = self._database.execute
        run("CREATE TABLE found (input, rank, root, id, path, place, size, version, is_photo)")
        for number, (root, files, needs_sorting) in enumerate(map(listing, paths)):
            prefix = printable(os.path.join(root, "")).removeprefix("./")
            self._database.executemany(
                "INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (number, 0 if needs_sorting else rank, prefix, *_stored(found))
                    for rank, found in enumerate(files)
                ),
            )
        self.notes = {"skipped": run("SELECT count(*) FROM found WHERE NOT is_photo").fetchone()[0]}
        shared = "SELECT 1 FROM found WHERE is_photo GROUP BY id HAVING count(DISTINCT root) > 1"
        if len(paths) > 1 and run(shared).fetchone():
            run("UPDATE found SET id = root || id")
        run(
            "CREATE TABLE photos AS SELECT id, path, place, size, version FROM found "
            "WHERE is_photo ORDER BY input, rank, id LIMIT ?",
            [limit or -1],
        )

    def _photos(self) -> Iterator[Found]:
        for id, path, *rest in self._database.execute("SELECT * FROM photos ORDER BY rowid"):
            yield Found(id, os.fsdecode(path), *rest)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for photo in self._photos():
            digest.update(b"%s\0%s\0" % (photo.id.encode(), photo.version))
        return digest.hexdigest()

    def ids(self) -> Iterator[str]:
        return (photo.id for photo in self._photos())

    def stamps(self) -> Array:
        stamps = (stamp([photo.id.encode(), photo.version]) for photo in self._photos())
        return np.fromiter(stamps, np.uint64, self.count)

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        wanted = (x for x in enumerate(self._photos()) if skip is None or not skip[x[0]])
        for archive, photos in itertools.groupby(wanted, lambda x: _archive(x[1])):
            opened = archives.reader(Path(archive)) if archive else contextlib.nullcontext()
            with opened as read_member:
                for row, photo in photos:
                    try:
                        yield Batch(np.array([row]), {self._column: [_read(photo, read_member)]})
                    except RowError as error:
                        yield Batch(NO_ROWS, {}, {row: str(error)})


def _stored(found: Found) -> tuple[object, ...]:
    return printable(found.id), os.fsencode(found.path), *found[2:]


def _archive(photo: Found) -> str | None:
    return None if photo.place is None else photo.path


def _read(photo: Found, read_member: Callable[[int, int], bytes] | None) -> bytes:
    if photo.size > MAX_ROW_BYTES:
        raise RowError(
            f"The file is too large: {photo.size >> 20} MiB, of at most {MAX_ROW_BYTES >> 20}."
        )
    try:
        if read_member is None or photo.place is None:
            with open(photo.path, "rb") as file:
                return file.read()
        content = read_member(photo.place, photo.size)
    except (*archives.DAMAGE, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError(printable(f"Cannot read the file: {cause}.")) from None
    if archives.version(len(content), zlib.crc32(content)) != photo.version:
        raise RowError("The archive changed while the job ran.")
    return content
