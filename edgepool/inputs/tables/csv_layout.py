"""Finds a CSV file's delimiter, its columns' names and its first row, from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgepool.inputs.tables.csv_header import Body, is_names, is_units
from edgepool.inputs.tables.csv_syntax import (
    Record,
    Row,
    UnclosedQuote,
    extent,
    records,
    unspaced,
    with_sound_quotes,
)
from edgepool.inputs.tables.numbers import as_number
from edgepool.inputs.tables.table import has_all, listed
from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable

_DELIMITERS = "\t;,|"
"""Of two that both split the rows, the first wins: commas also come inside numbers and text."""

_DECLARED_DELIMITER = re.compile(r'"?sep=([\t -!#-~])"?\s*')


@immutable
class Layout:
    """The rows start after `preamble` lines. If `is_spaced`, spaces follow each delimiter.

    `header_line` is given if it could pass for a row where it repeats, as in joined files.
    `units_line`, from 1, is a line in a table of text that seems to hold units.
    """

    delimiter: str
    names: Row
    preamble: int
    is_spaced: bool
    header_line: str = ""
    units_line: int = 0


def csv_layout(
    path: Path, lines: list[str], wanted: Sequence[str], values: int | None, header: bool | None
) -> Layout:
    """The arguments are those of `open_table`, and the file's first `lines`."""
    delimiter, samples = _split_rows(path, lines, values)
    named = None if header is False else _named_header(samples, delimiter, wanted)
    delimiter, place = named or (delimiter, _first_full_row(samples[delimiter], delimiter, lines))
    sample = samples[delimiter]
    start, end, row = sample[place]
    body = Body([record.row for record in sample[place + 1 :]])
    is_spaced = delimiter == " " or f"{delimiter} " in lines[end - 1]
    has_header = header if header is not None else bool(named) or values == 0 or body.is_under(row)
    above = (
        x.row for x in sample[:place] if not _is_prose(lines[x.start], lines[start], delimiter)
    )
    if values == 0 and header is None and any(sum(map(bool, x)) == len(row) > 1 for x in above):
        has_header = None  # The names may only be the text of a later row.
    if has_header is None:
        raise InputError(
            f"Line {start + 1} of {path} may be a header or a row: {listed(row)}. "
            "Say which with --header or --no-header."
        )
    if not has_header:
        return _without_header(sample, place, delimiter, is_spaced)
    names = _names(path, row, sample[place + 1 :], delimiter, lines)
    could_run = len(names) > 1 and (values == 0 or not (header or is_names(row, row)))
    layout = Layout(delimiter, names, end, is_spaced, lines[start] if could_run else "")
    if not body.rows:
        return layout
    second = sample[place + 1]
    if values == 0:
        has_units = not second.row[0] and (is_units(second.row) or set(second.row) == {"", "-"})
        return replace(layout, units_line=second.start + 1) if has_units else layout
    if is_units(second.row):
        return replace(layout, preamble=second.end)
    if not (header or named) and len(body.rows) > 1 and is_names(second.row, row):
        raise InputError(
            f"Lines {start + 1} and {second.start + 1} of {path} both look like a "
            "header. Remove the title or the row of units, or name the columns with --column. "
            "With --header, the second line is a row."
        )
    return layout


def _split_rows(
    path: Path, lines: list[str], values: int | None
) -> tuple[str, dict[str, list[Record]]]:
    """The likeliest delimiter, and the rows that each possible one gives."""
    declared = _DECLARED_DELIMITER.fullmatch(lines[0]) if lines else None
    text = "".join(["\n", *lines[1:]] if declared else lines)
    samples = {mark: _sample(text, mark) for mark in (declared[1] if declared else _DELIMITERS)}
    if not all(samples.values()):
        raise InputError(f"{path} has no rows.")
    delimiter = max(samples, key=lambda mark: _evenness(samples[mark], mark))
    if values not in (0, 1) and not _evenness(samples[delimiter], delimiter)[1]:
        spaced = [record for record in _sample(text, " ") if record.row[0] != "#"]
        if spaced and _evenness(spaced[1:] or spaced, " ")[0]:  # As NumPy and R write by default.
            return " ", {" ": spaced}
    elif values == 1 and ";" in samples and _has_only_decimal_commas(samples[";"]):
        return ";", samples
    return delimiter, samples


def _sample(text: str, delimiter: str) -> list[Record]:
    text = unspaced(text, delimiter)
    width = _usual([line.count(delimiter) + 1 for line in text.split("\n") if line] or [1])
    try:
        text = with_sound_quotes(text, delimiter, width, str)
    except UnclosedQuote as quote:  # The sample ends inside a cell, or the delimiter is another.
        text = "\n".join(text.split("\n")[: quote.line]) or text.replace('"', "")
    return [record for record in records(text, delimiter) if extent(record.row)]


def _usual(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _evenness(sample: Sequence[Record], delimiter: str) -> tuple[bool, bool, bool]:
    """Ranks a delimiter: it splits nearly all rows alike, or most, or it is the comma."""
    widths = [len(record.row) for record in sample]
    splits = (usual := _usual(widths)) > 1
    is_even = widths.count(usual) >= 0.8 * len(widths)
    return splits and is_even, splits, not splits and delimiter == ","


def _has_only_decimal_commas(sample: Sequence[Record]) -> bool:
    """A lone column of them has no semicolon to give it away, but its header has no comma."""
    first, *rows = (record.row for record in sample)
    are_numbers = [len(row) == 1 and as_number(row[0]) is not None for row in rows]
    return "," not in first[0] and len(first) == 1 and sum(are_numbers) > 0.8 * len(rows)


def _named_header(
    samples: dict[str, list[Record]], likeliest: str, wanted: Sequence[str]
) -> tuple[str, int] | None:
    """The delimiter and place of the first row that holds the names which the user gave.

    Names such as 1 and 2 show nothing, since the columns of a table with no header are so called.
    """
    width = max(len(record.row) for record in samples[likeliest])
    parts = [part for name in wanted for part in name.split(",")]
    if all(part.isdecimal() and 1 <= int(part) <= width for part in parts):
        return None
    found = []
    for mark, sample in samples.items():
        for place, (start, _, row) in enumerate(sample):
            most = max(len(row) - 2, len(row) / 2)  # A row above with more numbers is no title.
            numbers = (sum(as_number(cell) is not None for cell in x.row) for x in sample[:place])
            if has_all(row, wanted) and all(count <= most for count in numbers):
                is_other, is_split = mark != likeliest, len(row) > 1
                rank = is_other or not is_split, start, is_other and is_split, mark != ","
                found.append((rank, mark, place))
    return min(found)[1:] if found else None


def _is_prose(line: str, row_line: str, delimiter: str) -> bool:
    """Whether a line has spaces after the delimiter, as a title does, while a row has none."""
    return f"{delimiter} " in line and f"{delimiter} " not in row_line


def _first_full_row(sample: Sequence[Record], delimiter: str, lines: Sequence[str]) -> int:
    """The place of the first row that is no title and no comment."""
    width = _usual([extent(record.row) for record in sample])
    for place, (start, _, row) in enumerate(sample):
        filled = sum(bool(cell.strip()) for cell in row) + (not row[0].strip())
        if filled < width and (filled <= max(width / 2, 1) or row[0].startswith("#")):
            continue
        if place + 1 == len(sample) or not is_names(sample[place + 1].row, [""] * width):
            return place
        # A title may hold the delimiter. Then it is prose, or has numbers, and names follow it.
        is_prose = _is_prose(lines[start], lines[sample[-1].start], delimiter)
        body = Body([record.row for record in sample[place + 2 :]])
        has_numbers = any(as_number(cell) is not None for cell in row)
        is_title = is_prose or filled < width or (has_numbers and body.has_words(row))
        if not is_title or is_units(sample[place + 1].row):
            return place
    return 0


def _without_header(
    sample: Sequence[Record], place: int, delimiter: str, is_spaced: bool
) -> Layout:
    """Rows with gaps may come before the first full one, which is at `place`."""
    cells = _usual([len(record.row) for record in sample])
    width = max(extent(record.row) for record in sample if len(record.row) == cells)
    start = next(
        start
        for start, _, row in sample
        if start == sample[place].start
        or as_number(row[0]) is not None
        or (len(row) == cells and not row[0].startswith("#"))
    )
    return Layout(delimiter, [str(place + 1) for place in range(width)], start, is_spaced)


def _names(
    path: Path, header: Row, body: Sequence[Record], delimiter: str, lines: Sequence[str]
) -> Row:
    """R writes no header cell for its row names, so that its header is one cell short."""
    rows = [record.row for record in body]
    width = _usual([extent(row) for row in rows] or [0])
    names = [cell.strip() for cell in header[: max(width, extent(header))]]
    is_short = sum(extent(row) > len(header) for row in rows) > len(rows) / 2
    if not is_short or (len(header) == 1 and delimiter != "\t"):
        return names
    labels = [row[0] for row in rows]
    are_labels = len(set(labels)) == len(labels) and not any(
        (as_number(x) or 0) % 1 for x in labels
    )
    # Unless the labels are quoted, the extra cell may come from a bare comma in a number or text.
    is_plain = delimiter in "\t " or lines[body[-1].start].startswith('"')
    if width > len(header) + 1 or not (are_labels and is_plain):
        raise InputError(
            f"The header of {path} has {len(header)} names, but its rows have {width} cells. "
            "Name every column. Quote cells that hold the delimiter, as decimal commas may."
        )
    return ["", *names]
