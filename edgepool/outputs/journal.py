"""The rows that a job has finished, kept beside its output until that is whole.

The file is a header entry, then one entry for each batch in the order in which they finished.
For a retry or an update it also has the rows' stamps, ids and kept cells. Format 1 has
only the stamps.
"""

from __future__ import annotations

import array
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from edgepool.append_log import AppendLog, batch_from_entry, batch_to_entry
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept

FORMAT, VERSION = "edgepool results", 2
MISSING, DONE, FAILED = 0, 1, 2
_SYNC_SECONDS = 5.0
"""A kill loses nothing that was written. A power cut loses at most this much work."""

_MERGED_BYTES, _PIECE_ROWS = 2**20, 2**14


class Journal:
    """`state` says of each row whether it is MISSING, DONE or FAILED."""

    stamps: Array | None
    precisions: tuple[bytes, ...]

    def __init__(self, file: BinaryIO) -> None:
        self._log = AppendLog(file)
        self.header: Mapping[str, Any] = {}
        self._forget(0)

    def load(self) -> None:
        """Reads what an earlier run saved, up to the place where it was cut off."""
        for start, end, entry in self._log.scan():
            if start == 0:
                self._check(entry)
                self.header = entry
                self._forget(entry["count"])
            elif "stamps" in entry:
                self.stamps = entry["stamps"]
            elif "ids" in entry:
                self._id_offsets[entry["piece"] :] = array.array("q", [start])
            elif "precisions" in entry:
                self.precisions = entry["precisions"]
            elif "published" in entry:
                self.is_published, self.is_for_updates = True, entry.get("for_updates", False)
            else:
                self._note(start, batch_from_entry(entry), "stale" in entry)
            self._log.end = end

    def copy(self, file: BinaryIO) -> None:
        """Fills an empty journal from a published one. It stays empty if that is not whole."""
        for _, _, entry in AppendLog(file).scan():
            self._log.append(entry)
        self.load()
        if not self.is_published:
            self.header = {}
            self._forget(0)

    def restart(self, count: int, **header: object) -> None:
        self.header = {"format": FORMAT, "version": VERSION, "count": count, **header}
        self._log.end = 0
        self._forget(count)
        self.trim()
        self._log.append(self.header)

    @property
    def is_unfinished(self) -> bool:
        """Whether it has results that are in no output yet."""
        return "recipe" in self.header and not self.is_published and self.count(DONE) > 0

    def trim(self) -> None:
        """Drops what follows the last whole entry."""
        self._log.file.truncate(self._log.end)

    def count(self, state: int) -> int:
        pieces = np.array_split(self.state, len(self.state) // _PIECE_ROWS + 1)
        return sum(int(np.count_nonzero(piece == state)) for piece in pieces)

    def append(self, batch: Batch) -> int:
        """Keeps the rows that are new, and says how many they are."""
        is_new = self.state[batch.rows] == MISSING
        failures = {row: why for row, why in batch.failures.items() if self.state[row] == MISSING}
        new = replace(
            batch if is_new.all() else batch.only(np.flatnonzero(is_new)), failures=failures
        )
        if len(new) or failures:
            self._note(self._log.append(batch_to_entry(new)), new)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()
        return len(new) + len(failures)

    def append_stale(self, batch: Batch) -> None:
        """Keeps earlier results of rows that must run again. They count only if those then fail."""
        if len(batch):
            self._note(self._log.append(batch_to_entry(batch) | {"stale": True}), batch, True)

    def keep_stamps(
        self, stamps: Array, ids: Iterable[str | int] | None, kept: Kept | None = None
    ) -> None:
        """They let a later run tell which rows are as they were, have changed, or are absent."""
        rest = iter(ids or ())
        del self._id_offsets[:]
        while some := list(itertools.islice(rest, _PIECE_ROWS)):
            entry = {"ids": some, "piece": len(self._id_offsets)}
            if kept:
                start = len(self._id_offsets) * _PIECE_ROWS
                entry["kept"] = kept.part(start, start + len(some)).to_bytes()
            self._id_offsets.append(self._log.append(entry))
        self._log.append({"stamps": stamps})
        self.stamps = stamps

    def keep_precisions(self, choices: tuple[bytes, ...]) -> None:
        """The scales of a job below float32, which all its rows must share."""
        if choices != self.precisions:
            self._log.append({"precisions": choices})
            self.precisions = choices

    def ids(self) -> Iterator[str | int] | None:
        entries = (next(self._log.scan(offset))[2] for offset in self._id_offsets)
        return (id for entry in entries for id in entry["ids"]) if self._id_offsets else None

    def kept(self, rows: Array) -> Iterator[Kept]:
        """The kept cells of some rows, which must be in order and have ids."""
        from edgepool.inputs.kept import Kept

        for piece in np.unique(rows // _PIECE_ROWS).tolist():
            entry = next(self._log.scan(self._id_offsets[piece]))[2]
            yield Kept.from_bytes(entry["kept"]).of(
                rows[rows // _PIECE_ROWS == piece] % _PIECE_ROWS
            )

    def mark_published(self, for_updates: bool) -> None:
        """From now on the rows serve only for a retry or an update."""
        self._log.append({"published": True, "for_updates": for_updates})

    def sync(self) -> None:
        os.fsync(self._log.file.fileno())
        self._synced = time.monotonic()

    def in_order(self) -> Iterator[Batch]:
        """Every saved row by its number, holding in memory only those that finished early."""
        firsts = np.frombuffer(self._firsts, np.int64)
        order = np.argsort(firsts)
        bounds = np.append(firsts[order[1:]], len(self.state))
        pending: list[Batch] = []
        given, held, enough = 0, 0, _MERGED_BYTES
        for place, bound in zip(order, bounds, strict=False):
            start, end, entry = next(self._log.scan(self._offsets[place]))
            batch = batch_from_entry(entry)
            if "stale" in entry:
                batch = batch.only(np.flatnonzero(self.state[batch.rows] != DONE))
            pending.append(batch)
            held += end - start
            if held >= enough or bound == len(self.state):
                rest = _sorted(Batch.join(pending))
                while given < bound:
                    ready, rest = _split(rest, given := min(given + _PIECE_ROWS, bound))
                    yield ready
                pending, held = [rest], rest.nbytes
                enough = max(_MERGED_BYTES, 2 * held)

    def _forget(self, count: int) -> None:
        self.state = np.zeros(count, np.uint8)
        self.stamps = None
        self.precisions = ()
        self.is_published = self.is_for_updates = False
        self._offsets, self._firsts = array.array("q"), array.array("q")
        self._id_offsets: array.array[int] = array.array("q")
        self._synced = time.monotonic()

    def _note(self, offset: int, batch: Batch, is_stale: bool = False) -> None:
        rows = np.append(batch.rows, np.fromiter(batch.failures, np.int64))
        if not is_stale:
            self.state[rows] = DONE
            self.state[rows[len(batch) :]] = FAILED
        self._offsets.append(offset)
        self._firsts.append(rows.min())

    def _check(self, header: Any) -> None:
        if header["version"] > VERSION:
            raise InputError(
                f"{self._log.file.name} was written by a newer edgepool. Upgrade this one, "
                "or remove the file to start again."
            )


def _sorted(batch: Batch) -> Batch:
    if (np.diff(batch.rows) > 0).all():
        return batch
    return replace(batch.only(np.argsort(batch.rows)), failures=batch.failures)


def _split(batch: Batch, bound: int) -> tuple[Batch, Batch]:
    """The rows before `bound`, and the others."""
    cut = int(np.searchsorted(batch.rows, bound))
    early = {row: why for row, why in sorted(batch.failures.items()) if row < bound}
    late = {row: why for row, why in batch.failures.items() if row >= bound}
    parts = batch.part(0, cut), batch.part(cut, len(batch))
    return replace(parts[0], failures=early), replace(parts[1], failures=late)
