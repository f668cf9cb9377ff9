"""CSV as people save it: any usual delimiter, titles above the header, blank rows, no header."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgepool.inputs.csv_rows import Layout, Row, extent, read_rows
from edgepool.inputs.numbers import looks_numeric
from edgepool.inputs.table import Table, same_name
from edgepool.inputs.text_files import open_text
from edgepool.ops.errors import InputError

MAX_CELL_CHARACTERS = 2**24
_DELIMITERS = "\t;,|"
"""Of two that both split the rows, the first wins: commas also come inside numbers and text."""

_SAMPLED_LINES = 200
_TELLING_ROWS = 20
_WHOLE = re.compile(r"\s*-?\d{1,18}\s*")
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')

Sample = dict[tuple[int, int], Row]
"""The first rows that are not blank, by the lines at which they start and end."""


def csv_table(path: Path, wanted: Sequence[str], values: int | None) -> Table:
    """`wanted` are columns that the user named, which show where the header is.

    `values` is how many numbers the model takes: 0 for text, and None if that is open.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with open_text(path) as file:
        lines = list(itertools.islice(file, _SAMPLED_LINES))
    declared = _DECLARED_DELIMITER.fullmatch(lines[0]) if lines else None
    if declared:
        lines[0] = "\n"
    marks = declared[1] if declared else _DELIMITERS
    try:
        samples = {mark: _sample(lines, mark) for mark in marks}
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as a table: {error}. Save arrays as .npy.") from None
    if not all(samples.values()):
        raise InputError(f"{path} has no rows.")
    delimiter = max(samples, key=lambda mark: _evenness(samples[mark], mark))
    if values not in (0, 1) and not any(_evenness(samples[x], x)[1] for x in samples):
        spaced = {span: row for span, row in _sample(lines, " ").items() if row[0] != "#"}
        if spaced and _evenness(spaced, " ")[0]:  # As numpy.savetxt writes by default.
            delimiter, samples = " ", {" ": spaced}
    layout = _named_header(samples, delimiter, wanted)
    if layout is None and values == 1 and _has_only_decimal_commas(samples):
        delimiter = ";"
    layout = layout or _first_full_row(samples[delimiter], delimiter, values != 0)
    is_spaced = delimiter == " " or f"{layout.delimiter} " in lines[max(layout.preamble - 1, 0)]
    layout = replace(layout, is_spaced=is_spaced)
    read = functools.partial(read_rows, path, layout)
    has_points = layout.delimiter == "," and len(layout.names) > 1
    reals = functools.partial(read, as_reals=True) if has_points else None
    return Table(path, layout.names, read, layout.delimiter, read_reals=reals)


def _sample(lines: Sequence[str], delimiter: str) -> Sample:
    reader, rows, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), {}, 0
    for row in reader:
        if "".join(row).strip():
            rows[start, reader.line_num] = row
        start = reader.line_num
    return rows


def _usual(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _evenness(sample: Sample, delimiter: str) -> tuple[bool, bool, bool]:
    widths = [len(row) for row in sample.values()]
    splits = (usual := _usual(widths)) > 1
    return (
        splits and widths.count(usual) >= 0.8 * len(widths),
        splits,
        not splits and delimiter == ",",
    )


def _has_only_decimal_commas(samples: dict[str, Sample]) -> bool:
    """A lone column of them has no semicolon to give it away, but its header has no comma."""
    first, *rows = samples.get(";", {}).values() or [[","]]
    are_numbers = [len(row) == 1 and looks_numeric(row[0]) for row in rows]
    return "," not in first[0] and len(first) == 1 and sum(are_numbers) > 0.8 * len(rows)


def _named_header(
    samples: dict[str, Sample], likeliest: str, wanted: Sequence[str]
) -> Layout | None:
    layouts = [
        Layout(delimiter, row, end)
        for delimiter, sample in samples.items()
        for (_, end), row in sample.items()
        if wanted and all(any(same_name(cell, name) for cell in row) for name in wanted)
    ]
    if wide := [x for x in layouts if len(x.names) > 1 and x.delimiter == likeliest]:
        return wide[0]
    return min(layouts, key=lambda x: (x.preamble, x.delimiter != ","), default=None)


def _first_full_row(sample: Sample, delimiter: str, numeric: bool) -> Layout:
    """That row is the header, unless numbers come first."""
    rows = list(sample.values())
    width = _usual([extent(row) for row in rows])
    for place, ((start, end), row) in enumerate(sample.items()):
        below = rows[place + 1 :] or [[]]
        if numeric and row[0].strip() and _is_title(row, below[0], width):
            continue
        if numeric and _is_data(row, below[0], width) and not _heads_numbers(row, below):
            return Layout(delimiter, [str(n + 1) for n in range(width)], start)
        filled = sum(bool(cell.strip()) for cell in row) + (not row[0].strip())
        if filled >= width or (filled > max(width / 2, 1) and not row[0].startswith("#")):
            return Layout(delimiter, [cell.strip() for cell in row[: max(width, extent(row))]], end)
    (_, end), row = next(iter(sample.items()))
    return Layout(delimiter, row, end)


def _is_title(row: Row, after: Row, width: int) -> bool:
    """A title may hold the delimiter and a date, and has a row of names after it.

    A row of bad cells is no such row: it repeats itself, as N/A does, or has no letters.
    """
    names = {cell for cell in after if any(map(str.isalpha, cell)) and not looks_numeric(cell)}
    return len(names) == width > 1 and not looks_numeric(row[0])


def _is_data(row: Row, after: Row, width: int) -> bool:
    numbers = sum(map(looks_numeric, row))
    return numbers > 0 and numbers >= sum(map(looks_numeric, after)) / 2 and extent(row) > width / 2


def _heads_numbers(row: Row, below: Sequence[Row]) -> bool:
    """Columns may be called 0, 1, 2 or 2023, 2024, 2025. Such a run is a header, unless the rows
    below could have it among them."""
    run = {place: int(cell) for place, cell in enumerate(row) if _WHOLE.fullmatch(cell)}
    if len(run) < 2 or len(run) < sum(map(looks_numeric, row)):
        return False
    first, *_, last = names = list(run.values())
    if names != list(range(first, first + len(names))):
        return False
    if first == 0 and not row[0]:  # pandas leaves its index without a name.
        return True
    cells = [other[place] for other in below for place in run if place < len(other)]
    values = [int(cell) for cell in cells if _WHOLE.fullmatch(cell)]
    if len(values) < sum(map(looks_numeric, cells)):
        return True
    return len(below) >= _TELLING_ROWS and not any(first <= value <= last for value in values)
