"""CSV text as rows of any width, with its spaces and stray quotation marks settled."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from edgepool.inputs.text_files import MAX_LINE_CHARACTERS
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


def records(text: str, delimiter: str) -> Iterator[Record]:
    """For the first lines, and for blocks whose faults pyarrow would not place. No row is blank."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_CHARACTERS))
    lines = io.StringIO(text, "\n").readlines()
    for line in lines if len(text) > MAX_COLUMNS and '"' not in text else ():
        _check_width(line.count(delimiter) + 1)  # Millions of cells would take 500 MB to parse.
    reader, start = csv.reader(lines, delimiter=delimiter), 0
    for row in reader:
        _check_width(len(row))
        if "".join(row).strip() or row == [""]:  # A lone column's empty cell is written "".
            yield Record(start, reader.line_num, row)
        start = reader.line_num


def _check_width(cells: int) -> None:
    if cells > MAX_COLUMNS:
        raise InputError(
            f"A row has {cells:,} cells, and the limit is {MAX_COLUMNS:,}. Save it as .npy."
        )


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

    A parser would drop such a mark, or let it swallow the rows after it. Tab-separated text often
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
