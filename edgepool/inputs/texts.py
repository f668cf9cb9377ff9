"""Text as rows: the lines of a file, a table's column, or a pair of its columns."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from edgepool.inputs.tables.opening import open_table
from edgepool.inputs.tables.roles import is_index
from edgepool.inputs.tables.table import Cells, Table, chunk_rows, listed
from edgepool.inputs.text_files import NOT_UTF8, is_utf8
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions

MAX_TEXT_CHARACTERS = 2**24


class Texts(NamedTuple):
    """An entry at a position in `faults` is only a placeholder."""

    entries: list[str | tuple[str, ...]]
    faults: Mapping[int, str]
    ids: list[str | int] | None


def texts_in_files(paths: Sequence[Path], options: JobOptions) -> Iterator[Texts]:
    wanted, left = [*options.column, *filter(None, [options.id_column])], options.limit
    for path in paths:
        if left == 0:
            return
        table = open_table(path, wanted, 0, options.header)
        for cells, ids in table.selected(_places(table, options), options.id_column, left):
            yield _texts(cells, ids)
            left = left and left - cells.length


def texts_in_memory(columns: Sequence[Sequence[Any]], limit: int | None) -> Iterator[Texts]:
    lists = [list(column)[:limit] for column in columns]
    if len(lists) > 2 or len({len(column) for column in lists}) > 1:
        raise InputError("Give one list of texts, or two of the same length for pairs.")
    step = chunk_rows(1)
    for start in range(0, len(lists[0]), step):
        yield _texts(Cells([column[start : start + step] for column in lists], {}), None)


def _places(table: Table, options: JobOptions) -> list[int]:
    places = [table.place(name) for name in options.column]
    key = options.id_column and table.place(options.id_column)
    others = [i for i, name in enumerate(table.names) if i != key and not is_index(name, table)]
    # In a CSV file of text, nothing else tells a header from a row.
    is_plain = len(others) == 1 and (not table.delimiter or options.header is not None)
    if len(places) > 2 or not (places or is_plain):
        raise InputError(
            f"Name the text in {table.path} with --column, or a pair of texts with two. "
            f"It has {listed(table.names)}."
        )
    return places or others


def _texts(cells: Cells, ids: list[str | int] | None) -> Texts:
    entries: list[str | tuple[str, ...]] = []
    faults = dict(cells.faults)
    for position, row in enumerate(zip(*cells.columns, strict=True)):
        if fault := next(filter(None, map(_fault, row)), None):
            faults.setdefault(position, fault)
        entries.append("" if position in faults else row[0] if len(row) == 1 else row)
    return Texts(entries, faults, ids)


def _fault(cell: Any) -> str | None:
    if cell is None:
        return "The text is missing."
    if not isinstance(cell, str):
        return f"The cell holds {cell!r:.60}, not text."
    if len(cell) > MAX_TEXT_CHARACTERS:
        return f"The text has {len(cell)} characters. The limit is {MAX_TEXT_CHARACTERS}."
    return None if is_utf8(cell) else f"The row {NOT_UTF8}"
