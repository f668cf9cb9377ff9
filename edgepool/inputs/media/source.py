"""Media files as a source. Each is read once to plan its rows, and once more to send them."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from cachetools import LRUCache

from edgepool.append_log import AppendLog
from edgepool.inputs.listing import Found
from edgepool.inputs.media.plans import remembered
from edgepool.inputs.media.spans import Span
from edgepool.inputs.photos import PhotoSource
from edgepool.inputs.source import NO_ROWS, OPEN_FILES, Source, stamp
from edgepool.inputs.spool import keeping, nameless_file
from edgepool.ops import wire
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.track import MEDIA


class Cut(NamedTuple):
    """The plan of one row, which should give `children` records.

    `parent` lacks its packets, which are those of `span`. A `str` is why the row has failed.
    """

    parent: Any
    children: int = 0
    span: Span = Span(0, 0, 0)


class Cutter(Protocol):
    unit: ClassVar[str]
    """What the children are called."""

    def takes(self, name: str) -> bool:
        """Whether the file is one to cut. Any other is a photo, which is one row."""

    def plan(self, path: str) -> Sequence[Cut]:
        """At least one row."""

    def parents(self, path: str, plan: Sequence[Cut]) -> Iterator[Any]:
        """The parent of each row, whole."""


class MediaSource(Source):
    """`files` has a row for each file. `limit` counts records.

    If it `remembers`, it plans only the files that are new or changed since it last did.
    """

    is_always_stamped = True

    def __init__(
        self, files: PhotoSource, cutter: Cutter, limit: int | None, remembers: bool
    ) -> None:
        self._files, self._cutter, self._remembers = files, cutter, remembers
        self._cursors: LRUCache[int, Iterator[tuple[int, Any]]] = LRUCache(OPEN_FILES)
        self._next_rows: dict[int, int] = {}
        self._offsets: list[int] = []
        self._digests: list[int] = []
        children, firsts, nbytes = list[int](), [0], 0
        with keeping():
            self._plans = AppendLog(nameless_file(self))
            for file in files.files():
                plan = _limited(self._plan(file), limit)
                self._offsets.append(self._plans.append(packed := wire.pack(plan)))
                self._digests.append(stamp([packed]) if cutter.takes(file.id) else 0)
                children += [cut.children for cut in plan]
                firsts.append(len(children))
                nbytes += sum(cut.span.nbytes for cut in plan)
                if limit and not (limit := limit - sum(cut.children for cut in plan)):
                    break
        self._firsts, self.count = np.array(firsts), len(children)
        self.row_bytes = nbytes // max(self.count, 1)
        self.children, self.unit = np.array(children), cutter.unit
        self.follows = ~np.isin(np.arange(self.count), firsts)
        self.notes = {**files.notes, "files": len(self._offsets)}

    def _plan(self, file: Found) -> Sequence[Cut]:
        if not self._cutter.takes(file.id):
            return [Cut(None, 1, Span(0, 0, file.size))]

        def plan() -> bytes:
            return wire.pack(self._cutter.plan(file.path))

        try:
            file.check_ordinary()
            return _unpacked(remembered(file, self._cutter, plan) if self._remembers else plan())
        except RowError as error:
            return [Cut(str(error))]

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._files.fingerprint.encode() + self._plans.digest()).hexdigest()

    def ids(self) -> Iterator[str]:
        for id, rows in zip(self._files.ids(), np.diff(self._firsts), strict=False):
            yield from itertools.repeat(id, rows)

    def adopt_ids(self, earlier: Iterable[str | int]) -> None:
        self._files.adopt_ids(earlier)

    def skipped(self) -> Iterator[str]:
        return self._files.skipped()

    def stamps(self) -> Array:
        """A row's stamp is its file's, with how that was cut, plus its place in the file.

        So a photo has the stamp that it has in a job without videos.
        """
        own = self._files.stamps()[: len(self._digests)] ^ np.array(self._digests, np.uint64)
        rows = np.diff(self._firsts)
        places = np.arange(self.count) - np.repeat(self._firsts[:-1], rows)
        return np.asarray(np.repeat(own, rows) + places.astype(np.uint64))

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        wanted = np.ones(self.count, bool) if skip is None else ~skip
        is_needed = np.logical_or.reduceat(wanted, self._firsts[:-1])
        is_photo = np.array([not self._cutter.takes(id) for id in self._files.ids()])
        is_photo[: len(is_needed)] &= is_needed
        photos = self._files.chunks(~is_photo)
        for number, file in itertools.compress(enumerate(self._files.files()), is_needed):
            first, stop = self._firsts[number : number + 2].tolist()
            if is_photo[number]:
                photo = next(photos)  # It has one column or one failure.
                (content,) = next(iter(photo.columns.values()), photo.failures.values())
                yield _batch(first, content)
                continue
            for row in (first + np.flatnonzero(wanted[first:stop])).tolist():
                yield _batch(row, self._parent(number, file, row))

    def _parent(self, number: int, file: Found, row: int) -> Any:
        """Reads on from the file's last row that was asked for, or starts it again."""
        cursor = self._cursors.pop(number, None)
        if cursor is None or self._next_rows[number] > row:
            cursor = enumerate(self._parents(number, file), self._firsts[number])
        parent = next(parent for own, parent in cursor if own == row)
        if row + 1 < self._firsts[number + 1]:
            self._cursors[number], self._next_rows[number] = cursor, row + 1
        return parent

    def _parents(self, number: int, file: Found) -> Iterator[Any]:
        plan = _unpacked(next(self._plans.scan(self._offsets[number]))[2])
        parents = self._cutter.parents(
            file.path, [x for x in plan if not isinstance(x.parent, str)]
        )
        try:
            for cut in plan:
                yield cut.parent if isinstance(cut.parent, str) else next(parents)
        except RowError as error:
            yield from itertools.repeat(str(error))


def _unpacked(plan: bytes) -> list[Cut]:
    return [Cut(parent, children, Span(*span)) for parent, children, span in wire.unpack(plan)]


def _limited(plan: Sequence[Cut], limit: int | None) -> Sequence[Cut]:
    if not limit:
        return plan
    for number, cut in enumerate(plan):
        if cut.children >= limit:
            return [*plan[:number], Cut(cut.parent and cut.parent.limited(limit), limit, cut.span)]
        limit -= cut.children
    return plan


def _batch(row: int, parent: Any) -> Batch:
    if isinstance(parent, str):
        return Batch(NO_ROWS, {}, {row: parent})
    return Batch(np.array([row]), {MEDIA: [wire.pack(parent)]})
