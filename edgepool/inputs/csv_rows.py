"""Reads the rows of a CSV file whose layout is known."""

import csv
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson

from edgepool.inputs.table import Cells
from edgepool.inputs.text_files import open_text
from edgepool.ops.errors import InputError

Row = list[str]
_BLOCK_CHARACTERS = 2**18
_END_OF_LINE = -7e300
"""A number that no table holds."""


@dataclass(frozen=True)
class Layout:
    """The rows start after `preamble` lines. If `is_spaced`, a space follows each delimiter."""

    delimiter: str
    names: Row
    preamble: int
    is_spaced: bool = False


def extent(row: Row) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((place + 1 for place, cell in enumerate(row) if cell.strip()), default=0)


def read_rows(
    path: Path, layout: Layout, places: Sequence[int], as_reals: bool = False
) -> Iterator[Cells]:
    """Cells are text. With `as_reals`, a block of nothing but plain numbers comes as arrays."""
    with open_text(path) as file:
        read = sum(1 for _ in itertools.islice(file, layout.preamble))
        while lines := file.readlines(_BLOCK_CHARACTERS):
            cells = _reals(lines, layout, places) if as_reals else None
            if (cells := cells or _split(lines, layout, places)) is None:
                cells, count = _parse(path, layout, places, lines, file, read)
                read += count
            else:
                read += len(lines)
            if cells.length:
                yield cells


def _reals(lines: Sequence[str], layout: Layout, places: Sequence[int]) -> Cells | None:
    """Plain numbers between commas are nearly a JSON array, which orjson reads fastest of all."""
    text = "".join(lines).replace("\n", f",{_END_OF_LINE},")
    shape = len(lines), len(layout.names) + 1
    try:
        packed = struct.pack(f"{shape[0] * shape[1]}d", *orjson.loads(f"[{text[:-1]}]"))
    except (ValueError, struct.error):
        return None
    rows = np.frombuffer(packed).reshape(shape)
    is_even = (rows[:, -1] == _END_OF_LINE).all()
    return Cells([rows[:, place] for place in places], {}) if is_even else None


def _split(lines: Sequence[str], layout: Layout, places: Sequence[int]) -> Cells | None:
    """Lines with no quotes, blanks or missing cells are cut up all at once, which is far faster."""
    text, mark, width = "".join(lines), layout.delimiter, len(layout.names)
    if '"' in text or layout.is_spaced:
        return None
    cells = text.replace("\n", f"{mark}\n{mark}").split(mark)[:-1]
    ends = cells[width :: width + 1]
    is_even = len(cells) == len(lines) * (width + 1) and ends.count("\n") == len(lines)
    if not (is_even and all(map(str.strip, cells[:: width + 1]))):
        return None
    return Cells([cells[place :: width + 1] for place in places], {})


def _parse(
    path: Path,
    layout: Layout,
    places: Sequence[int],
    lines: Sequence[str],
    rest: Iterable[str],
    before: int,
) -> tuple[Cells, int]:
    """Also says how many lines it took, since the last row may run on into the `rest`."""
    rows: list[Row] = []
    width, faults, count = len(layout.names), {}, 0
    for found, taken, error in _records(itertools.chain(lines, rest), layout):
        line = before + count + 1
        if error and taken > 1:
            raise InputError(
                f"{path} has a quotation mark on line {line} that is not closed, so its later "
                f"rows cannot be told apart ({error}). Close or double the mark."
            )
        for row in found:
            is_missing = row == [""] and width == 1  # Written as "", to tell it from a blank line.
            if not (error or is_missing or "".join(row).strip()):
                continue
            if width == 1 and row and extent(row) > 1:  # A lone column needs no quotes.
                row = [layout.delimiter.join(row)]
            elif len(row) < width or (len(row) > width and extent(row) > width):
                faults[len(rows)] = (
                    f"Line {line} has a stray quotation mark or too long a cell: {error}."
                    if error
                    else f"Line {line} has {len(row)} cells, and the table has {width} columns."
                )
                row += [""] * width
            rows.append(row)
        if (count := count + taken) >= len(lines):
            break
    return Cells([[row[place] for row in rows] for place in places], faults), count


def _records(
    lines: Iterable[str], layout: Layout
) -> Iterator[tuple[list[Row], int, csv.Error | None]]:
    """Each record's rows, how many lines it took, and what is wrong with it.

    Tab-separated text often has no quoting. So where quotation marks are astray or would join
    lines that are each a whole row, they are only text.
    """
    parsed, kept = itertools.tee(lines)
    reader = csv.reader(
        parsed, delimiter=layout.delimiter, skipinitialspace=layout.is_spaced, strict=True
    )
    width = len(layout.names)
    while True:
        start, error = reader.line_num, None
        try:
            rows = [next(reader)]
        except StopIteration:
            return
        except csv.Error as raised:
            rows, error = [[]], raised
        taken = list(itertools.islice(kept, reader.line_num - start))
        if (error or len(taken) > 1) and layout.delimiter == "\t" and width > 1:
            plain = [line.removesuffix("\n").split("\t") for line in taken]
            if all(len(row) == width for row in plain):
                rows, error = plain, None
        yield rows, len(taken), error
