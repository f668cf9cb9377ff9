"""A table's cells as numbers, with either decimal mark."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError

_SPELLING = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\u202f": " "})
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"  # noqa: RUF001
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
"""By decimal mark. The other mark, a space or an apostrophe may group thousands."""

_NO_GROUPS = {mark: str.maketrans(mark, ".", f"{group} '’") for mark, group in (".,", ",.")}  # noqa: RUF001
_TRUTHS = {"true": 1, "false": 0}
_MISSING = re.compile(
    r"[-?.]*|n/?a|[-+]?(nan|inf)|null|none|missing|\\n|#n/a|#.*[!?]", re.IGNORECASE
)
_SAMPLED_CELLS = 2000
_SLOW_CELLS = 256


def as_number(cell: str) -> float | None:
    """With a decimal point if that fits, or else a comma. It is for looking at a sample."""
    text = _plain(cell, ".") or _plain(cell, ",")
    return None if text is None else float(text)


def is_truth(cell: str) -> bool:
    return cell.strip().lower() in _TRUTHS


def is_missing(cell: Any) -> bool:
    """Whether the cell is empty, or holds a usual sign for a value that is not there."""
    return cell is None or (isinstance(cell, str) and bool(_MISSING.fullmatch(cell.strip())))


def _plain(cell: str, mark: str) -> str | None:
    """As Python writes it, if the cell is a number with that decimal mark."""
    text = cell.translate(_SPELLING).strip()
    return text.translate(_NO_GROUPS[mark]) if _FORMS[mark].fullmatch(text) else None


def _has_no_marks(cells: Sequence[Any]) -> bool:
    text = "".join(cells) if set(map(type, cells)) == {str} else "."
    return "." not in text and "," not in text


class Numbers:
    """Converts one table's cells. Unless given, the decimal mark is learnt from the first ones."""

    def __init__(self, where: object, mark: str | None, delimiter: str | None) -> None:
        self._where = where
        self._mark = mark
        self._delimiter = delimiter

    @property
    def reads_points(self) -> bool:
        return self._mark == "." or (self._mark is None and self._delimiter != ";")

    def learn(self, columns: Sequence[Sequence[Any] | Array]) -> None:
        if self._mark is not None:
            return
        votes, doubtful = {".": 0, ",": 0}, []
        for column in columns:
            texts = () if isinstance(column, np.ndarray) or _has_no_marks(column) else column
            marked = [x for x in texts if isinstance(x, str) and ("." in x or "," in x)]
            for cell in marked[: _SAMPLED_CELLS // len(columns) + 1]:
                fitting = [mark for mark in _FORMS if _plain(cell, mark)]
                if len(fitting) == 1:
                    votes[fitting[0]] += 1
                elif fitting:
                    doubtful.append(cell)
        point_is_usual = self._delimiter != ";"
        points = sum("." in cell for cell in doubtful) if point_is_usual else 0
        if self._delimiter != "," and not votes["."] and 0 < votes[","] <= points:
            votes[","] = 0  # Either the commas are slips, or the points group thousands.
        else:
            votes["."] += points
        if any(votes.values()):
            self._mark = max(votes, key=lambda mark: votes[mark])
        elif doubtful:
            raise InputError(
                f"In {self._where}, the mark in {doubtful[0]!r} may start decimals or group "
                "thousands. Name the decimal mark with --decimal , or --decimal ."
            )

    def convert(self, cells: Sequence[Any] | Array, whole: bool) -> tuple[Array, dict[int, str]]:
        """One row for each cell, as int64 or float64, and what is wrong with some of them."""
        dtype = np.dtype(np.int64 if whole else np.float64)
        if isinstance(cells, np.ndarray):
            if cells.dtype.kind in "iub" or (cells.dtype.kind == "f" and not whole):
                return cells.reshape(len(cells), -1), {}
            cells = cells.tolist()
        if (plain := self._at_once(cells, dtype)) is not None:
            return plain.reshape(len(cells), -1), {}
        if isinstance(cells[0], str) and len(cells) > _SLOW_CELLS:  # Most of them may be plain.
            middle = len(cells) // 2
            (head, faults), (tail, later) = (
                self.convert(half, whole) for half in (cells[:middle], cells[middle:])
            )
            if head.shape[1] == tail.shape[1]:
                return np.concatenate([head, tail]), faults | {middle + i: later[i] for i in later}
        rows, faults = {}, {}
        for position, cell in enumerate(cells):
            try:
                rows[position] = np.array(self._values(cell, whole), dtype)
            except (ValueError, OverflowError):
                kind = "a whole number" if whole else "a number"
                is_empty = cell is None or not str(cell).strip()
                shown = cell.tolist() if isinstance(cell, np.ndarray) else cell
                faults[position] = "is empty" if is_empty else f"holds {shown!r:.60}, not {kind}"
        return _stacked(rows, faults, len(cells), dtype), faults

    def _at_once(self, cells: Sequence[Any], dtype: np.dtype[Any]) -> Array | None:
        """The usual case, in which every cell is a plain number."""
        is_whole = dtype.kind == "i"
        try:
            if not isinstance(cells[0], str):
                array = np.array(cells)
                return array if array.dtype.kind in ("iub" if is_whole else "iubf") else None
            text = "\0".join(cells)
            if "_" in text or (self._mark == "," and "." in text):  # Python would take these.
                return None
            plain = text.replace(",", ".").split("\0") if self._mark == "," else cells
            array = np.fromiter(map(int if is_whole else float, plain), dtype)
        except (ValueError, TypeError, OverflowError):
            return None
        return array if len(array) == len(cells) and np.isfinite(array).all() else None

    def _values(self, cell: Any, whole: bool) -> list[float]:
        if isinstance(cell, np.ndarray):
            cell = cell.tolist()
        if isinstance(cell, list):
            return [value for entry in cell for value in self._values(entry, whole)]
        if isinstance(cell, str):
            if (truth := _TRUTHS.get(cell.strip().lower())) is not None:
                return [truth]
            text = _plain(cell, self._mark or ".") or ""
            cell = int(text) if text.lstrip("+-").isdigit() else float(text)
            if math.isinf(cell):
                raise ValueError
        if not hasattr(cell, "__float__") or (whole and int(cell) != cell):
            raise ValueError
        return [int(cell) if whole else float(cell)]


def _stacked(
    rows: dict[int, Array], faults: dict[int, str], count: int, dtype: np.dtype[Any]
) -> Array:
    """Cells that hold lists must be as long as most are."""
    width = int(np.bincount([len(row) for row in rows.values()] or [1]).argmax())
    array = np.zeros((count, width), dtype)
    for position, row in rows.items():
        if len(row) == width:
            array[position] = row
        else:
            faults[position] = f"holds {len(row)} values, not {width}"
    return array
