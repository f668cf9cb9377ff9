"""Tells a row of totals, by its label or by its numbers. It becomes an error row."""

import re

import numpy as np

from edgepool.ops.compiler.tensor import Array

TOTALS = "The row holds the totals of the rows above it. If it is data, move it further up."
_LABELS = r"(?:grand |sub)?total[es]?(?: \(.*?\))?|sum|summe|gesamt|somme|average|avg|mean|overall"
_LAST_LINES = 5
_TELLING_ROWS = 3


def total_lines(text: str, delimiter: str) -> list[int]:
    """The lines, from 1, near the end of CSV text that start with a label such as "Total".

    Labels that also come further up, or more than once, are categories.
    """
    mark = re.escape(delimiter)
    label = re.compile(rf'[{mark}" ]*({_LABELS}):?[" ]*{mark}', re.IGNORECASE)
    lines = text.rstrip(f"{delimiter} \n").split("\n")
    found = {n: match[1] for n, line in enumerate(lines[1:], 2) if (match := label.match(line))}
    is_last = min(found, default=0) > len(lines) - _LAST_LINES
    return list(found) if is_last and len(set(found.values())) == len(found) else []


class Sums:
    """Adds up a table's columns as its chunks pass."""

    def __init__(self) -> None:
        self._sums: Array | float = 0.0
        self._terms = 0

    def ends_with_totals(self, values: Array) -> bool:
        """Whether the chunk's last row is, in every column, the sum of all rows before it."""
        last = values[-1].astype(np.float64)
        with np.errstate(all="ignore"):
            above = self._sums + np.einsum("ij->j", values[:-1], dtype=np.float64)
            self._sums = above + last
        # A few small numbers add up to the next one by chance.
        needed = _TELLING_ROWS if np.count_nonzero(last) > 1 else _TELLING_ROWS**2
        if self._terms < _TELLING_ROWS**2:
            self._terms += int(values[:-1].any(axis=1).sum())
        # Spreadsheets round what they show, but only many rows and columns tell that from chance.
        is_telling = self._terms >= _TELLING_ROWS**2 and np.count_nonzero(last) > 1
        is_sum = np.allclose(last, above, rtol=5e-3 if is_telling else 1e-6, atol=0)
        return bool(is_sum and self._terms >= needed and np.abs(last).max() > 2)
