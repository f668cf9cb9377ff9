"""Tells rows of totals by their numbers and their labels. They become error rows."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from edgepool.inputs.tables.csv_syntax import MAX_COLUMNS
from edgepool.inputs.tables.table import Cells
from edgepool.ops.compiler.tensor import Array

TOTALS = "The row holds the totals of other rows. If it is data, give --no-totals."
_LABEL = (
    r"(?P<label>(?P<sure>grand total|sub-? ?total)|(?P<plain>total[es]?|summe|gesamt)"
    r"|[a-z][\w ]{0,40} total|sum|somme|average|avg|mean|overall)(?: \(.*?\))?:?"
)
_LAST_LINES, _BLOCK_ROWS = 5, 4096
_TELLING_ROWS, _TELLING_PRODUCT = 3, 30
_ROUNDED = 5e-3


def labelled_lines(text: str, delimiter: str, is_first: bool, is_last: bool) -> dict[int, bool]:
    """The lines of a CSV block that start with a label of totals, and whether that settles it.

    "Subtotal" does, and "Total" at an end of the table. Other labels that repeat are categories.
    """
    has_letters = any(letter in text for letter in "lmgLMG")  # Each label has one, and no number.
    if not (has_letters and (is_first or is_last or "otal" in text)):
        return {}
    mark, text = re.escape(delimiter), "\n" + text.rstrip(f"{delimiter} \n") + delimiter
    found, line, done = {}, 0, 1
    for match in re.finditer(rf'\n[{mark}" ]*+{_LABEL}[" ]*{mark}', text, re.IGNORECASE):
        found[line := line + text.count("\n", done, done := match.start() + 1)] = match
    counts = Counter(match["label"] for match in found.values())
    end = text.count("\n") - _LAST_LINES if is_last else len(text)
    return {
        n: bool(x["sure"] or (x["plain"] and (n >= end or (is_first and not n))))
        for n, x in found.items()
        if x["sure"] or counts[x["label"]] == 1
    }


def _labelled_rows(labels: Iterable[str | None], limit: int | None) -> dict[int, bool]:
    """As `labelled_lines`, by row, for a format that gives each row's first cell apart."""
    lines = (x if x and x.isprintable() and x.strip() else "-" for x in labels)
    found, start = dict[int, bool](), 0
    block = list(itertools.islice(lines, _BLOCK_ROWS))
    while block and (limit is None or start < limit):
        following = list(itertools.islice(lines, _BLOCK_ROWS))
        if len(following) < _BLOCK_ROWS:
            block, following = block + following, []
        own = labelled_lines("\t\n".join(block), "\t", not start, not following)
        found |= {start + line: is_settled for line, is_settled in own.items()}
        block, start = following, start + len(block)
    return found


class Totals:
    """Adds up a table's columns as its chunks pass: all rows, and those since the last totals.

    `labels` are those of `Table.labels`, of which only `limit` may be needed.
    """

    def __init__(self, labels: Iterable[str | None], limit: int | None) -> None:
        self._labelled, self._passed = deque(_labelled_rows(labels, limit).items()), 0
        self._first: Array | None = None
        self._sums: Array = np.zeros((2, 1))
        self._terms, self._peak = np.zeros(2, int), 0.0

    def faults(self, cells: Cells, numeric: Sequence[Array]) -> dict[int, str]:
        """The faults of the next chunk, with its totals among them."""
        faults, labelled = dict(cells.faults), set(cells.labelled)
        start, self._passed = self._passed, self._passed + cells.length
        while self._labelled and self._labelled[0][0] < self._passed:
            row, is_settled = self._labelled.popleft()
            labelled.add(row - start)
            if is_settled:
                faults[row - start] = TOTALS
        if not 0 < sum(x.shape[1] for x in numeric) <= MAX_COLUMNS:  # No spreadsheet is wider.
            return faults
        known = {at for at in labelled if faults.get(at) == TOTALS}
        return dict.fromkeys(self._among(np.hstack(numeric), labelled, known), TOTALS) | faults

    def _among(self, values: Array, labelled: Collection[int], known: Collection[int]) -> list[int]:
        """The positions of totals in a chunk. The `known` ones are left out of the sums too."""
        with np.errstate(all="ignore"):
            values = values.astype(np.float64, copy=False)
            if not np.isfinite(sizes := np.einsum("ij,ij->i", values, values)).all():
                values = np.nan_to_num(values, posinf=0, neginf=0)
                sizes = np.einsum("ij,ij->i", values, values)
            if self._first is None:
                self._first = values[0] * (0 not in known)
            found, start = [], 0
            while start < len(values):
                for at in self._suspects(sizes, start, labelled):
                    self._add(values[start:at], sizes[start:at])
                    start, row = at + 1, values[at]
                    sums = zip(self._sums, self._terms, strict=True)
                    if at in known or any(_adds_up(row, *x, at in labelled) for x in sums):
                        found.append(at)
                        self._sums[1] = self._terms[1] = self._peak = 0
                        break
                    self._add(values[at:start], sizes[at:start])
        return found

    def are_first(self) -> bool:
        """Whether the first row is the sum of all the others, once those have passed."""
        first = self._first
        return first is not None and _adds_up(first, self._sums[0] - first, self._terms[0] - 1)

    def _suspects(self, sizes: Array, start: int, labelled: Collection[int]) -> Iterator[int]:
        """The last row, those with a label, and those larger than any since the last totals."""
        above = start + np.flatnonzero(sizes[start:] > self._peak)
        peaks = np.maximum.accumulate(np.append(self._peak, sizes[above]))
        larger = above[sizes[above] > 1.02 * peaks[:-1]].tolist()
        return (at for at in sorted({*larger, *labelled, len(sizes) - 1}) if at >= start)

    def _add(self, rows: Array, sizes: Array) -> None:
        self._sums = self._sums + np.ones(len(rows)) @ rows
        self._terms += np.count_nonzero(sizes)
        self._peak = sizes.max(initial=self._peak)


def _adds_up(row: Array, sums: Array, terms: int, is_labelled: bool = False) -> bool:
    """A few small numbers add up to the next by chance. With a label, most of them are enough."""
    if not (count := np.count_nonzero(row)) or not terms:
        return False
    if is_labelled:
        are_near = np.isclose(row, [sums, sums / terms], rtol=_ROUNDED, atol=0).any(axis=0)
        return bool(2 * np.count_nonzero(are_near & (row != 0)) > count)
    log_product = np.log(np.abs(row[row != 0])).sum()
    is_small = not (row % 1).any() and log_product < np.log(_TELLING_PRODUCT)
    if is_small or terms < (_TELLING_ROWS if count > 1 else _TELLING_ROWS**2):
        return False
    # Spreadsheets round what they show, but only many rows and columns tell that from chance.
    is_telling = terms >= _TELLING_ROWS**2 and count > 1
    return bool((np.abs(row - sums) <= (_ROUNDED if is_telling else 1e-6) * np.abs(sums)).all())
