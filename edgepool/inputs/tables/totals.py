"""Tells a row of totals, by its label or by its numbers. It becomes an error row."""

import re

import numpy as np

from edgepool.ops.compiler.tensor import Array

TOTALS = "The row holds the totals of the rows above it. If it is data, move it further up."
_LABELS = r"(?:grand |sub)?totals?|totale?|sum|summe|gesamt|somme|average|mean"
_LAST_LINES = 5
_TELLING_ROWS = 3


def total_label(text: str, delimiter: str) -> int | None:
    """The line, from 1, near the end of CSV text that starts with a label such as "Total".

    A label that comes more than once is a category.
    """
    mark = re.escape(delimiter)
    label = re.compile(rf'[{mark}" ]*(?:{_LABELS}):?[" ]*{mark}', re.IGNORECASE)
    lines = text.rstrip(f"{delimiter} \n").split("\n")
    found = [number for number, line in enumerate(lines, 1) if label.match(line)]
    return found[0] if len(found) == 1 and found[0] > max(len(lines) - _LAST_LINES, 1) else None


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
            is_sum = np.allclose(last, above, rtol=1e-6, atol=0)
        # A few small numbers add up to the next one by chance.
        needed = _TELLING_ROWS if np.count_nonzero(last) > 1 else _TELLING_ROWS**2
        if self._terms < _TELLING_ROWS**2:
            self._terms += int(values[:-1].any(axis=1).sum())
        return bool(is_sum and self._terms >= needed and np.abs(last).max() > 2)
