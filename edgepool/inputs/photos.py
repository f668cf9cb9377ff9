"""Photos as rows. Each is the bytes of its file, which a later step decodes."""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import re
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from edgepool.inputs import archives
from edgepool.inputs.listing import (
    Found,
    Listing,
    Takes,
    is_pattern,
    is_photo,
    listing,
    listing_in_format_1,
)
from edgepool.inputs.source import MAX_ROW_BYTES, NO_ROWS, Source, places_of, stamp
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError, RowError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.framing import Framing

_SAMPLED_PHOTOS, _SAMPLED_BYTES = 64, 2**16
_LIKE_AN_ESCAPE = re.compile(r"\\(?=x(5c|[89a-f][0-9a-f]))")


class PhotoSource(Source):
    """The list of files is in a temporary database, which sorts millions in little memory.

    `framing` is the job's. With `in_format_1`, the rows and ids are those of such a journal.
    `takes` picks the files, which for another source may be videos or recordings.
    """

    framing: Framing | None = None
    is_always_stamped = True

    def __init__(
        self,
        paths: Sequence[Path],
        column: str,
        limit: int | None,
        in_format_1: bool = False,
        takes: Takes = is_photo,
    ) -> None:
        self._paths, self._column, self._limit = paths, column, limit
        # One thread may read rows while another reads ids, and they must not share a statement.
        self._database = sqlite3.connect("", check_same_thread=False, cached_statements=0)
        weakref.finalize(self, self._database.close)
        listings = (
            listing_in_format_1(x) if in_format_1 else listing(x, takes=takes) for x in paths
        )
        try:
            self._list(listings, printable if in_format_1 else as_id)
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot list the photos: {error}. Make room in TMPDIR.") from None
        totals = self._database.execute("SELECT count(*), total(size) FROM photos").fetchone()
        self.count, self.row_bytes = totals[0], int(totals[1] / max(totals[0], 1))

    def _list(self, listings: Iterable[Listing], spelled: Callable[[str], str]) -> None:
        run = self._database.execute
        run(f"CREATE TABLE found (input, rank, root, {', '.join(Found._fields)})")
        for number, (root, files, needs_sorting) in enumerate(listings):
            prefix = spelled(os.path.join(root, "")).removeprefix("./")
            self._database.executemany(
                "INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (number, 0 if needs_sorting else n, prefix, spelled(id), os.fsencode(at), *rest)
                    for n, (id, at, *rest) in enumerate(files)
                ),
            )
        self.notes = {"skipped": run("SELECT count(*) FROM found WHERE NOT is_row").fetchone()[0]}
        shared = "SELECT 1 FROM found WHERE is_row GROUP BY id HAVING count(DISTINCT root) > 1"
        self._has_roots = bool(len(self._paths) > 1 and run(shared).fetchone())
        if self._has_roots:
            run("UPDATE found SET id = root || id WHERE is_row")
        run(
            f"CREATE TABLE photos AS SELECT {', '.join(Found._fields)} FROM found "
            "WHERE is_row ORDER BY input, rank, id LIMIT ?",
            [self._limit or -1],
        )

    def files(self) -> Iterator[Found]:
        for id, path, *rest in self._database.execute("SELECT * FROM photos ORDER BY rowid"):
            yield Found(id, os.fsdecode(path), *rest)

    def skipped(self) -> Iterator[str]:
        query = "SELECT root || id FROM found WHERE NOT is_row ORDER BY input, rank, id"
        return (name for (name,) in self._database.execute(query))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Where inodes cannot tell two sets of files apart, a sample of their content does."""
        digest, stride = hashlib.sha256(), self.count // _SAMPLED_PHOTOS + 1
        for row, photo in enumerate(self.files()):
            digest.update(b"%s\0%s\0%s\0" % (photo.id.encode(), photo.version, photo.inode))
            if row % stride == 0 and photo.place is None and photo.size:
                with contextlib.suppress(OSError), open(photo.path, "rb") as file:
                    file.seek(max(photo.size - _SAMPLED_BYTES, 0) // 2)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()

    def ids(self) -> Iterator[str]:
        return (photo.id for photo in self.files())

    def adopt_ids(self, earlier: Iterable[str | int]) -> None:
        """`album/cats/a.jpg` is `a.jpg` when it is named alone, but was `cats/a.jpg` in `album`.

        So a file takes the longest earlier id that its path ends in, and that no other row has.
        """
        run = self._database.execute
        run("CREATE TABLE earlier (id PRIMARY KEY, is_taken)")
        self._database.executemany("INSERT OR IGNORE INTO earlier VALUES (?, 0)", zip(earlier))
        run("UPDATE earlier SET is_taken = 1 WHERE id IN (SELECT id FROM photos)")
        if not run("SELECT 1 FROM earlier WHERE NOT is_taken").fetchone():
            return
        # For a file that was found in a folder, a shorter id is that of another file.
        has_folders = any(path.is_dir() or is_pattern(path) for path in self._paths)
        may_shorten = self._has_roots or not has_folders
        for row, photo in enumerate(self.files(), 1):
            for id in _endings(photo):
                known = run("SELECT is_taken FROM earlier WHERE id = ?", [id]).fetchone()
                if id == photo.id and (known or not may_shorten):
                    break
                if known == (0,):
                    run("UPDATE earlier SET is_taken = 1 WHERE id = ?", [id])
                    run("UPDATE photos SET id = ? WHERE rowid = ?", [id, row])
                    break

    def stamps(self) -> Array:
        return self._hashes(lambda photo: [photo.id.encode(), photo.version, photo.inode])

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        for row, photo, read_member in self._opened(None if skip is None else ~skip):
            try:
                yield Batch(np.array([row]), {self._column: [_read(photo, read_member)]})
            except RowError as error:
                yield Batch(NO_ROWS, {}, {row: str(error)})

    def numbers_in_format_1(self, fingerprint: str) -> Array | None:
        old, numbers = self._in_format_1
        digest = hashlib.sha256()
        for photo in old.files():
            digest.update(b"%s\0%s\0" % (photo.id.encode(), photo.version))
        return numbers if digest.hexdigest() == fingerprint else None

    def stamps_in_format_1(self) -> Array:
        old, numbers = self._in_format_1
        stamps = old._hashes(lambda photo: [photo.id.encode(), photo.version])
        return np.append(stamps, np.uint64(0))[numbers]

    def changed_since_format_1(self, wanted: Array) -> Array:
        from edgepool.ops.rows.upright import differs_from_format_1

        changed = wanted.copy()
        for row, photo, read_member in self._opened(wanted):
            with (
                contextlib.suppress(RowError, OSError),
                io.BytesIO(_read(photo, read_member))
                if read_member
                else open(photo.path, "rb") as file,
            ):
                changed[row] = differs_from_format_1(file, self.framing)
        return changed

    @functools.cached_property
    def _in_format_1(self) -> tuple["PhotoSource", Array]:
        """The rows of such a journal, and the number among them of each of these, or -1."""
        old = PhotoSource(self._paths, self._column, self._limit, in_format_1=True)
        keys, old_keys = (
            source._hashes(lambda photo: [os.fsencode(photo.path), str(photo.place).encode()])
            for source in (self, old)
        )
        return old, places_of(keys, old_keys, np.ones(old.count, bool))

    def _hashes(self, parts: Callable[[Found], list[bytes]]) -> Array:
        return np.fromiter(map(stamp, map(parts, self.files())), np.uint64, self.count)

    def _opened(self, wanted: Array | None) -> Iterator[tuple[int, Found, archives.Reader | None]]:
        """Rows by number, each with the reader of its archive."""
        rows = (x for x in enumerate(self.files()) if wanted is None or wanted[x[0]])
        for archive, photos in itertools.groupby(rows, lambda x: _archive(x[1])):
            with archives.reader(Path(archive)) if archive else contextlib.nullcontext() as reader:
                for row, photo in photos:
                    yield row, photo, reader


def as_id(name: str) -> str:
    """A stray byte is spelled `\\xe9`. Where a name has that very text, so is its backslash."""
    return printable(_LIKE_AN_ESCAPE.sub(r"\\x5c", name) if "\\" in name else name)


def _endings(photo: Found) -> list[str]:
    """The ids that a file could have by the way in which the inputs are named, longest first."""
    inside = "" if photo.place is None else f"/{photo.id}"
    parts = as_id(os.path.abspath(photo.path)).split("/")
    endings = {"/".join(parts[start:]) + inside for start in range(len(parts))}
    return sorted({*endings, as_id(photo.path) + inside, photo.id}, key=len, reverse=True)


def _archive(photo: Found) -> str | None:
    return None if photo.place is None else photo.path


def _read(photo: Found, read_member: archives.Reader | None) -> bytes:
    if photo.size > MAX_ROW_BYTES:
        raise RowError(
            f"The file is too large: {photo.size >> 20} MiB, of at most {MAX_ROW_BYTES >> 20}."
        )
    try:
        if read_member is None or photo.place is None:
            photo.check_ordinary()
            with open(photo.path, "rb") as file:
                return file.read()
        content = read_member(photo.place, photo.size)
    except (*archives.DAMAGE, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError(printable(f"Cannot read the file: {cause}.")) from None
    if archives.version(len(content), zlib.crc32(content)) != photo.version:
        raise RowError("The archive changed while the job ran.")
    return content
