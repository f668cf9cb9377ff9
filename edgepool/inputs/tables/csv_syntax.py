"""Splits CSV text into cells with pyarrow, and settles the quotation marks that it misreads."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
from pyarrow import csv

from edgepool.inputs.text_files import MAX_LINE_CHARACTERS, is_utf8
from edgepool.ops.errors import InputError

Row: TypeAlias = list[str]
MAX_COLUMNS = 2**18
_INSIDE_QUOTES = re.compile(r'(?:[^"]++|"")*+')


class Record(NamedTuple):
    """A row, and the lines from `start` up to `end` that hold it, counted from 0."""

    start: int
    end: int
    row: Row


class UnclosedQuote(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def arrow_columns(
    text: str,
    delimiter: str,
    width: int,
    types: Mapping[int, Any],
    on_uneven: Callable[[Any], str] | None = None,
) -> list[Any]:
    """The columns at the places in `types`. A cell or row that does not fit is a `ValueError`."""
    data = text.encode()
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(
            column_names=list(map(str, range(width))), block_size=len(data) + 1, use_threads=False
        ),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven,
        ),
        csv.ConvertOptions(
            column_types={str(place): kind for place, kind in types.items()},
            include_columns=list(map(str, types)),
            null_values=[],
        ),
        memory_pool=pa.system_memory_pool(),
    )
    return [column.chunk(0) for column in table.columns]


def records(text: str, delimiter: str) -> list[Record]:
    """Rows of any width, without the blank ones. pyarrow takes one width at a time."""
    if not is_utf8(text):  # As Latin-1, stray bytes pass through pyarrow and spoil only their cell.
        found = records(text.encode(errors="surrogateescape").decode("latin-1"), delimiter)
        for _, _, row in found:
            row[:] = [cell.encode("latin-1").decode(errors="surrogateescape") for cell in row]
        return found
    wider: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: Any) -> str:
        wider[row.actual_columns][row.number] = row.text
        return "skip"

    lone = _rows(text, delimiter, 1, set_aside)
    if max(wider, default=0) > MAX_COLUMNS:
        raise InputError(
            f"A row has {max(wider):,} cells, and the limit is {MAX_COLUMNS:,}. Save it as .npy."
        )
    rows: dict[int, Row] = {}
    for width, texts in wider.items():
        rows.update(zip(texts, _rows("\n".join(texts.values()), delimiter, width), strict=True))
    found, lines, start, others = [], text.split("\n"), 0, iter(lone)
    for number in range(1, len(rows) + len(lone) + 1):
        content = "".join(row := rows.get(number) or next(others))
        end = start + 1 + content.count("\n")
        if content.strip() or lines[start] == '""':  # A lone column's empty cell is written "".
            found.append(Record(start, end, row))
        start = end
    return found


def _rows(
    text: str, delimiter: str, width: int, on_uneven: Callable[[Any], str] | None = None
) -> list[Row]:
    types = dict.fromkeys(range(width), pa.string())
    columns = arrow_columns(text + "\n", delimiter, width, types, on_uneven)
    return list(map(list, zip(*(column.to_pylist() for column in columns), strict=True)))


def extent(row: Row) -> int:
    """A row's width, without the empty cells that spreadsheets pad it with."""
    return next((end for end in range(len(row), 0, -1) if row[end - 1].strip()), 0)


def unspaced(text: str, delimiter: str) -> str:
    """Without the spaces at the start of each cell."""
    at_start = rf"(?<![^{re.escape(delimiter)}\n])"
    if '"' not in text:
        return re.sub(rf"{at_start} +", "", text)
    return re.sub(rf'{at_start} *+("(?:[^"]++|"")*+")?', r"\1", text)


def with_sound_quotes(text: str, delimiter: str, width: int, next_line: Callable[[], str]) -> str:
    """Reads on to the end of a quoted cell, and makes each stray quotation mark plain text.

    pyarrow would drop such a mark, or let it swallow the rows after it. Tab-separated text often
    has no quoting, so there a mark is also stray if it would join lines of `width` cells each.
    """
    if '"' not in text:
        return text
    inner = rf"[^{re.escape(delimiter)}\n]"
    closing = re.compile(rf'" *+(?!{inner})')
    sound = re.compile(rf'(?:[^"]++|(?<={inner})"|"(?:[^"\n]++|"")*+{closing.pattern})*+')
    parts, done, start = [], 0, 0
    while (start := _end(sound, text, start)) < len(text):
        end = _end(_INSIDE_QUOTES, text, start + 1)
        while end == len(text) and (more := _up_to_quote(next_line, end - start)):
            end = _end(_INSIDE_QUOTES, text := text + more, end)
        line_end = text.find("\n", end)
        lines = text[text.rfind("\n", 0, start) + 1 : line_end if line_end > 0 else None]
        are_rows = delimiter == "\t" and all(
            line.count("\t") == width - 1 for line in lines.split("\n") if line
        )
        if closing.match(text, end) and not are_rows:
            start = end + 1
            continue
        if delimiter != "\t" and "\n" in text[start:end].rstrip():
            raise UnclosedQuote(text.count("\n", 0, start))
        end = _end(re.compile(f"{inner}*"), text, start)
        parts += [text[done:start], '"', text[start:end].replace('"', '""'), '"']
        done = start = end
    return "".join([*parts, text[done:]])


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _up_to_quote(next_line: Callable[[], str], held: int) -> str:
    lines = []
    while held <= MAX_LINE_CHARACTERS and (line := next_line()):
        lines.append(line)
        held += len(line)
        if '"' in line:
            break
    return "".join(lines)
