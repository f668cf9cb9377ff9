"""What the readers of CSV, JSON Lines, Parquet and plain lines have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError

ColumnCells: TypeAlias = Sequence[Any] | Array
"""Cells as the file has them, with None for a missing one. Plain numbers may come as an array."""

_LISTED_NAMES = 12


class Cells(NamedTuple):
    """A chunk of rows, by column. `faults` are rows that could not be read, by position.

    The rows that are `labelled` start with a word such as "Total".
    """

    columns: Sequence[ColumnCells]
    faults: Mapping[int, str]
    labelled: Collection[int] = ()

    @property
    def length(self) -> int:
        return len(self.columns[0])


class Table(ABC):
    """A file of named columns.

    Where its chunks end, and how its faults are worded, is part of a saved job's fingerprint.
    A change to either keeps jobs that were interrupted before it from resuming.
    """

    delimiter: str | None = None
    """That of a CSV file."""

    is_ordered = True
    may_have_totals = True
    index: Collection[str] = ()
    """Columns that the file itself marks as row labels."""

    optional: Collection[int] = ()
    """The places of columns whose empty cells may be read as NaN."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.names = path, names

    @abstractmethod
    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        """The columns at some places in `names`.

        Those at the places `reals` are wanted only as floats, and have decimal points.
        """

    def stored(self, places: Sequence[int]) -> Iterator[Sequence[Any]]:
        """Chunks of some columns in the file's own types: Arrow arrays, or else lists."""
        return (cells.columns for cells in self.read(places))

    def labels(self) -> Iterable[str | None]:
        """Each row's first cell, if it is text. Nothing where `read` finds the labelled rows."""
        return ()

    def named(self, given: Iterable[str]) -> list[int]:
        """The places of the columns that an option names, each once."""
        parts = (part for name in given for part in split_name(name, self.names))
        return list(dict.fromkeys(map(self.place, parts)))

    def selected(
        self,
        places: Sequence[int],
        id_column: str | None,
        limit: int | None,
        reals: Collection[int] = (),
    ) -> Iterator[tuple[Cells, list[str | int] | None]]:
        """The first `limit` rows of some columns, with their ids."""
        keys = [] if id_column is None else [self.place(id_column)]
        for columns, faults, labelled in self.read([*places, *keys], set(reals) - set(keys)):
            columns = [column[:limit] for column in columns]
            count = len(columns[0])
            faults = {position: why for position, why in faults.items() if position < count}
            cells = Cells(columns[: len(places)], faults, {at for at in labelled if at < count})
            yield cells, _ids(columns[-1]) if keys else None
            if limit is not None and not (limit := limit - count):
                return

    @functools.cached_property
    def _places(self) -> Mapping[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name, []).append(place)
        return places

    def place(self, name: str) -> int:
        exact = self._places.get(name)
        places = exact or [i for i, own in enumerate(self.names) if same_name(own, name)]
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns called {name!r}. Rename one.")
        if not places:
            raise InputError(f"{self.path} has no column {name!r}. It has {listed(self.names)}.")
        return places[0]


def _ids(column: ColumnCells) -> list[str | int]:
    cells = column.tolist() if isinstance(column, np.ndarray) else column
    values = (x.tolist() if isinstance(x, np.ndarray) else x for x in cells)
    return [
        x if type(x) is int and -(2**63) <= x < 2**63 else printable("" if x is None else str(x))
        for x in values
    ]


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def split_name(given: str, names: Iterable[str]) -> list[str]:
    """The user may join names with commas, unless one of the table's `names` is written so."""
    return [given] if any(same_name(given, name) for name in names) else given.split(",")


def has_all(names: Collection[str], wanted: Iterable[str]) -> bool:
    parts = (part for given in wanted for part in split_name(given, names))
    return all(any(same_name(part, name) for name in names) for part in parts)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(repr(name[:40]) for name in names[:_LISTED_NAMES]) + more


def chunk_rows(columns: int) -> int:
    return min(max(2**15 // max(columns, 1), 1), 4096)
