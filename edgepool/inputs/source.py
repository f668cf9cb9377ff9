"""What every kind of input offers a job: numbered rows, streamed in batches."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept

MAX_ROW_BYTES = 256 * 2**20
MAX_BATCH_BYTES = 16 * 2**20
"""A batch ends early once it holds this much, whatever number of rows was asked for."""

OPEN_FILES = 32
"""So many files may keep their place between calls of a source's `chunks`."""

CHUNK_BYTES = 2**20
_FEW_ROWS, _FEW_BYTES = 4096, 2**23
NO_ROWS = np.empty(0, np.int64)


class NoRows(InputError):
    """The inputs hold nothing to run."""


class Source(ABC):
    count: int
    row_bytes: int
    """The mean size of a row as it is sent."""

    notes: Mapping[str, int] = {}
    """Counts for the summary: files `skipped`, rows `truncated`."""

    kept: "Kept | None" = None
    """Each row's cells in the columns that `--keep` names."""

    regroup: Callable[[Iterator[Batch]], Iterator[Batch]] = iter
    """Joins chunks that are cheaper to run together. It has no part in the fingerprint."""

    children: Array | None = None
    """If rows give many records: about how many each gives. Users know those as `unit`."""

    unit = "rows"
    skipped_names: Sequence[str] = ()

    follows: Array | None = None
    """If several rows share an input and its id: marks all but the first of each input."""

    is_sequential = False
    """Whether a row's result depends on the row that it follows, as under a model with state."""

    is_always_stamped = False
    """Whether `stamps` costs little beside any job on such rows, however many they are."""

    @property
    def is_quick_to_stamp(self) -> bool:
        is_small = self.count <= _FEW_ROWS and self.count * self.row_bytes <= _FEW_BYTES
        return self.is_always_stamped or is_small

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Differs whenever the rows or their ids may."""

    @abstractmethod
    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        """The rows, in handy pieces. `skip` only spares work: rows in it may still come."""

    def ids(self) -> Iterator[str | int] | None:
        """Each row's name, or None if rows go by their numbers."""
        return None

    def adopt_ids(self, earlier: Iterable[str | int]) -> None:  # noqa: B027
        """Gives rows the ids that they had in an earlier run, where those depend on the inputs."""

    def skipped(self) -> Iterator[str]:
        """The names of the files that are no rows."""
        return iter(self.skipped_names)

    def stamps(self) -> Array:
        """For each row, a number that stays the same for as long as its result would."""
        stamps = np.zeros(self.count, np.uint64)
        for chunk in self.chunks(None):
            entries = zip(*chunk.columns.values(), strict=True)
            stamps[chunk.rows] = [stamp(map(_content, entry)) for entry in entries]
        return stamps

    def numbers_in_format_1(self, fingerprint: str) -> Array | None:
        """The number that each row has in a journal of format 1, or -1 if it has none there.

        None if the journal's `fingerprint` is that of other inputs.
        """
        return np.arange(self.count) if fingerprint == self.fingerprint else None

    def stamps_in_format_1(self) -> Array:
        """The rows' stamps as a journal of format 1 has them."""
        return self.stamps()

    def changed_since_format_1(self, wanted: Array) -> Array:
        """Of the rows that `wanted` marks, those whose results in such a journal were wrong."""
        return np.zeros(self.count, bool)

    def batches(self, size: int | Callable[[], int], skip: Array | None = None) -> Iterator[Batch]:
        """Every row that `skip` does not mark, once. A `size` function is asked for each batch.

        Its size is a bound. A batch ends short sooner than cut a regrouped chunk, since each piece
        of one costs a program.
        """
        may_end_short = callable(size) and self.regroup is not iter
        parts: list[Batch] = []
        room = held = 0
        for whole in self.regroup(self.chunks(skip)):
            chunk, start = _without(whole, skip), 0
            if chunk.failures:
                yield Batch(NO_ROWS, {}, chunk.failures)
            if may_end_short and parts and len(chunk) > room:
                yield Batch.join(parts)
                parts, room, held = [], 0, 0
            while start < len(chunk):
                room = room or max(size if isinstance(size, int) else size(), 1)
                parts.append(part := chunk.part(start, start + room))
                start, room, held = start + len(part), room - len(part), held + part.nbytes
                if not room or held >= MAX_BATCH_BYTES:
                    yield Batch.join(parts)
                    parts, room, held = [], 0, 0
        if parts:
            yield Batch.join(parts)


def _content(entry: Any) -> bytes:
    """A parent's entry may be a list, with an array for each child."""
    return b"\0".join(map(_content, entry)) if isinstance(entry, list) else entry.tobytes()


def _without(chunk: Batch, skip: Array | None) -> Batch:
    if skip is None:
        return chunk
    skipped = skip[chunk.rows]
    kept = chunk.only(np.flatnonzero(~skipped)) if skipped.any() else chunk
    return replace(kept, failures={r: why for r, why in chunk.failures.items() if not skip[r]})


def stamp(parts: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest(), "little")


def places_of(values: Array, among: Array, eligible: Array) -> Array:
    """For each value, the place of an eligible one that equals it, or -1."""
    places = np.flatnonzero(eligible)
    if not len(places):
        return np.full(len(values), -1)
    places = places[np.argsort(among[places])]
    nearest = places[np.searchsorted(among[places], values).clip(max=len(places) - 1)]
    return np.where(among[nearest] == values, nearest, -1)


def file_version(status: os.stat_result) -> bytes:
    """Changes when a file does, even if the tool that changed it put back the modification time."""
    return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def unreadable(path: object, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.")


def check_row_bytes(nbytes: int, where: object) -> None:
    if nbytes > MAX_ROW_BYTES:
        raise InputError(
            f"A row of {where} has {nbytes >> 20} MiB, and the limit is {MAX_ROW_BYTES >> 20} MiB. "
            "Rows lie along the first axis."
        )
