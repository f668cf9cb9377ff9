"""Tells a header and a row of units from the rows of numbers below them."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence

from edgepool.inputs.tables.csv_syntax import Row, extent
from edgepool.inputs.tables.numbers import as_number, is_missing, is_truth

_SAMPLED_CELLS = 20_000
_FEW_ROWS, _MANY_ROWS = 5, 20
_YEARS = range(1900, 2101)
_SYMBOL = (
    r"(?:[kMGhcmµμun]?(?:m|g|s|l|L|Pa|Hz|W|Wh|V|A|J|N|K|bar|mol)|h|min|°[CF]?|deg[CF]?)[23²³]?"
)
_UNIT = re.compile(rf"\[.*\]|\(\D.*\)|[%$€£]|units?|ppm|rpm|dB|EUR|USD|{_SYMBOL}(?:/{_SYMBOL})*")


def _is_word(cell: str) -> bool:
    is_value = is_missing(cell) or is_truth(cell) or as_number(cell) is not None
    return not is_value and any(map(str.isalpha, cell))


def is_names(row: Row, like: Row) -> bool:
    """Whether the row has a different word for each cell of `like`, of which there are several."""
    return len(set(filter(_is_word, row))) == len(like) > 1


def is_units(row: Row) -> bool:
    """Single letters are more often names or bad cells than units, so they are not enough."""
    cells = [cell.strip() for cell in row if cell.strip() not in ("", "-", "1")]
    are_units = all(_UNIT.fullmatch(cell) and not is_missing(cell) for cell in cells)
    return are_units and any(len(cell) > 1 or not cell.isalpha() for cell in cells)


class Body:
    """The rows below one that may be a header."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows

    @functools.cached_property
    def _numbers(self) -> Mapping[int, list[float]]:
        """The values of each column that holds more numbers than words."""
        width = max(map(extent, self.rows), default=1)
        rows, found = self.rows[: max(_SAMPLED_CELLS // width, _MANY_ROWS)], {}
        for place, cells in enumerate(itertools.zip_longest(*rows, fillvalue="")):
            values = [value for value in map(as_number, cells) if value is not None]
            if values and (len(values) == len(cells) or len(values) >= sum(map(_is_word, cells))):
                found[place] = values
        return found

    def has_words(self, row: Row) -> bool:
        """Whether the row has a word above a column of numbers."""
        return any(_is_word(cell) for place, cell in enumerate(row) if place in self._numbers)

    def is_under(self, row: Row) -> bool | None:
        """Whether the row is these rows' header, or None if that is in doubt."""
        own = {place: x for place, x in enumerate(map(as_number, row)) if x is not None}
        if not own:
            return self.has_words(row) or (not self._numbers and any(map(_is_word, row)))
        if not self.has_words(row) and any(
            is_missing(row[i]) for i in self._numbers if 0 < i < len(row)
        ):
            return False
        own = {place: x for place, x in own.items() if place in self._numbers}
        names = list(own.values())
        are_bare = all(row[place].strip().isdecimal() for place in own)  # 1.0 is a measurement.
        if are_bare and _counts_up(names):
            has_index = names[0] in (0, 1) and not row[0]  # pandas and R give it no name.
            is_usual = (names[0] == 0 and len(names) > 2) or names[0] in _YEARS
            if has_index or self.has_words(row):
                return True
            below = zip(*map(self._numbers.__getitem__, own), strict=False)
            if is_usual and not all(map(_counts_up, below)):
                return self._is_unlike(own) or None
            if is_usual and len(_steps([names[0], *self._numbers[min(own)]])) > 1:
                return self._is_unlike(own)
        return None if self.has_words(row) or self._stands_out(own, are_bare) else False

    def _is_unlike(self, own: Mapping[int, float]) -> bool:
        """Whether the rows have fractions, or are many and have none of the numbers in `own`."""
        below = {x for place in own for x in self._numbers[place]}
        is_apart = len(self.rows) >= _MANY_ROWS and below.isdisjoint(own.values())
        return is_apart or any(x % 1 for x in below)

    def _stands_out(self, own: Mapping[int, float], is_whole: bool) -> bool:
        """Whether the numbers differ from one another as names do, and from those below them."""
        if not own or len(set(own.values())) < len(own):
            return False
        below = [x for place in own for x in self._numbers[place]]
        has_fractions = sum(x % 1 != 0 for x in below) > len(below) / 2
        if not is_whole and sorted(names := list(own.values())) not in (names, names[::-1]):
            return False  # Fractions that name columns, such as wavelengths, are in order.
        if len(self.rows) < _FEW_ROWS:
            return is_whole and has_fractions and len(own) > 1
        spans = (
            (x, min(self._numbers[place]), max(self._numbers[place])) for place, x in own.items()
        )
        far = sum(not 2 * low - high <= x <= 2 * high - low for x, low, high in spans)
        return (is_whole and has_fractions) or far > len(own) / 2


def _counts_up(values: Sequence[float]) -> bool:
    return _steps(values) == {1} and not values[0] % 1


def _steps(values: Sequence[float]) -> set[float]:
    return {b - a for a, b in itertools.pairwise(values)}
