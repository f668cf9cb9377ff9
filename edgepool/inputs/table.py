"""What the readers of CSV, JSON Lines and Parquet have in common."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError

_LISTED_NAMES = 12


class Cells(NamedTuple):
    """A run of rows, by column. `faults` are rows that could not be read, by position."""

    columns: Sequence[Sequence[Any] | Array]
    faults: Mapping[int, str]

    @property
    def length(self) -> int:
        return len(self.columns[0])


@dataclass(frozen=True)
class Table:
    """`read` streams the columns at some places in `names`.

    `delimiter` is that of a CSV file, whose cells are all text. `read_reals` is a faster `read`,
    for when all that is wanted is floats with decimal points.
    """

    path: Path
    names: Sequence[str]
    read: Callable[[Sequence[int]], Iterator[Cells]]
    delimiter: str | None = None
    is_ordered: bool = True
    read_reals: Callable[[Sequence[int]], Iterator[Cells]] | None = None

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


def same_name(a: str, b: str) -> bool:
    return a.strip().casefold() == b.strip().casefold()


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(repr(name[:40]) for name in names[:_LISTED_NAMES]) + more


def chunk_rows(columns: int) -> int:
    return min(max(2**15 // max(columns, 1), 1), 4096)
