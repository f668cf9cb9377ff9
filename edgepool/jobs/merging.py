"""Matches a job's rows with those of an earlier run, and keeps the ones that it now lacks."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from edgepool.inputs.source import Source, places_of, stamp
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.outputs.journal import DONE, FAILED, Journal


class Merge(NamedTuple):
    """For each row of `source`, numbers of old rows, or -1 where there is none.

    `origins` are those whose outcome still holds, and `earlier` those with the same id.
    """

    source: Source
    origins: Array
    earlier: Array | None = None
    stamps: Array | None = None


def merged(old: Journal, source: Source, keeps_absent: bool, keeps_failures: bool) -> Merge:
    """So the user may mend or remove the inputs that failed, or name only some of the inputs.

    If finished rows are absent, the inputs are only some of the job's. With `keeps_failures`, the
    failed rows among the others then still stand.
    """
    assert old.stamps is not None
    stamps, has_result = source.stamps(), _has_result(old)
    as_saved = source.stamps_in_format_1() if old.header["version"] == 1 else stamps
    origins = places_of(as_saved, old.stamps, old.state == DONE)
    if source.is_sequential and source.follows is not None:  # Rows after one that reruns do too.
        reruns = np.cumsum(origins < 0)
        before = np.maximum.accumulate(np.where(source.follows, 0, reruns - (origins < 0)))
        origins[reruns > before] = -1
    old_ids, ids = old.ids(), source.ids()
    if old_ids is None or ids is None:
        earlier = np.full(source.count, -1)
        if ids is None:  # A row that was edited keeps its number.
            edited = np.flatnonzero(origins[: len(old.state)] < 0)
            earlier[edited] = np.where(np.isin(old.stamps[edited], as_saved), -1, edited)
        lost = _count_lost(old, has_result, as_saved[origins >= 0], earlier)
        if lost and keeps_absent:
            raise InputError(
                f"{lost:,} of the finished rows are not among these inputs, and would be lost. "
                "Give all the inputs again, or add --overwrite."
            )
        return Merge(source, origins, earlier, stamps)
    hashes, old_hashes = _hashes(ids), _hashes(old_ids)
    same = earlier = places_of(
        _distinct(hashes), _distinct(old_hashes), np.ones(len(old.state), bool)
    )
    is_absent = ~np.isin(np.arange(len(old.state)), earlier)
    if source.follows is not None:  # A file that changed is cut anew, so none of its old rows stay.
        is_absent = ~np.isin(old_hashes, hashes)
        # One that cannot be read at all now keeps its results, as if it were gone.
        is_unread = ~source.follows & (source.children == 0) & ~np.append(source.follows[1:], False)
        is_absent |= np.isin(old_hashes, hashes[is_unread]) & has_result
        earlier = np.full(source.count, -1)
    if not (keeps_absent and (is_absent & has_result).any()):
        return Merge(source, origins, earlier, stamps)
    absent = np.flatnonzero(is_absent & (has_result | ((old.state == FAILED) & keeps_failures)))
    after = np.full(len(old.state), -1)
    after[same[same >= 0]] = np.flatnonzero(same >= 0)
    places = np.maximum.accumulate(after)[absent] + 1
    if source.follows is not None:
        starts = np.append(np.flatnonzero(~source.follows), source.count)
        places = starts[np.searchsorted(starts, places)]
    wanted = set(absent.tolist())
    names = [id for row, id in enumerate(old.ids() or ()) if row in wanted]
    whole = _WithAbsentRows(source, places, names)
    if source.kept:
        both = source.kept.joined([part.table for part in (source.kept, *old.kept(absent))])
        added = source.count + np.arange(len(absent))
        whole.kept = both.of(np.insert(np.arange(source.count), places, added))
    return Merge(
        whole,
        np.insert(origins, places, absent),
        np.insert(earlier, places, absent),
        np.insert(stamps, places, old.stamps[absent]),
    )


def _has_result(journal: Journal) -> Array:
    marks = np.zeros(len(journal.state), bool)
    for batch in journal.in_order():
        marks[batch.rows] = True
    return marks


def _count_lost(old: Journal, has_result: Array, kept_stamps: Array, earlier: Array) -> int:
    """Rows with equal content share a stamp, so each of them must be found once."""
    assert old.stamps is not None
    needed = has_result & ~np.isin(np.arange(len(has_result)), earlier)
    return int(np.count_nonzero(~np.isin(_distinct(old.stamps[needed]), _distinct(kept_stamps))))


def _hashes(ids: Iterable[str | int]) -> Array:
    return np.fromiter((stamp([ascii(id).encode()]) for id in ids), np.uint64)


def _distinct(hashes: Array) -> Array:
    """Tells equal hashes apart, by adding to each how many of them came before it."""
    order = np.argsort(hashes, kind="stable")
    result = hashes.copy()
    repeats = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    result[order] += repeats.astype(np.uint64)
    return result


class _WithAbsentRows(Source):
    """A source with rows put in before the given `places`. Only the journal has their results."""

    def __init__(self, source: Source, places: Array, ids: list[str | int]) -> None:
        self._source, self._places, self._ids = source, places, ids
        self._is_own = np.insert(np.ones(source.count, bool), places, False)
        self.count, self.row_bytes, self.notes = len(self._is_own), source.row_bytes, source.notes
        self.unit, self.is_always_stamped = source.unit, True
        if source.children is not None:
            self.children = np.insert(source.children, places, 0)
        if source.follows is not None:
            self.follows = np.insert(source.follows, places, False)

    @property
    def fingerprint(self) -> str:
        added = ascii(self._ids).encode() + self._places.tobytes()
        return hashlib.sha256(self._source.fingerprint.encode() + added).hexdigest()

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        numbers = np.flatnonzero(self._is_own)
        for chunk in self._source.chunks(None if skip is None else skip[numbers]):
            failures = {int(numbers[row]): why for row, why in chunk.failures.items()}
            yield Batch(numbers[chunk.rows], chunk.columns, failures)

    def ids(self) -> Iterator[str | int]:
        own, absent = self._source.ids() or iter(()), iter(self._ids)
        return (next(own if is_own else absent) for is_own in self._is_own)
