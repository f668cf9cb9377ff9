"""Text as rows: the lines of a file, a table's column, or a pair of its columns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from edgepool.inputs.tables.opening import Tables
from edgepool.inputs.tables.roles import free_names, not_kept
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


def texts_in_tables(tables: Tables, options: JobOptions) -> Iterator[Texts]:
    for table in tables.opened(options.column, 0):
        for cells, ids in table.selected(_places(table, options), options.id_column, tables.left):
            yield _texts(cells, ids)
            tables.counts[table] += cells.length


def texts_in_memory(columns: Sequence[Sequence[Any]], limit: int | None) -> Iterator[Texts]:
    lists = [list(column)[:limit] for column in columns]
    if len(lists) > 2 or len({len(column) for column in lists}) > 1:
        raise InputError("Give one list of texts, or two of the same length for pairs.")
    step = chunk_rows(1)
    for start in range(0, len(lists[0]), step):
        yield _texts(Cells([column[start : start + step] for column in lists], {}), None)


def _places(table: Table, options: JobOptions) -> list[int]:
    places = [table.place(name) for name in options.column]
    free = free_names(table, options)
    others = not_kept(table, free, options) or free
    # In a CSV file of text, nothing else tells a header from a row.
    is_named = options.header is not None or options.drop or others != free
    is_plain = len(others) == 1 and (not table.delimiter or is_named)
    if len(places) > 2 or not (places or is_plain):
        raise InputError(
            f"Name the text in {table.path} with --column, or a pair of texts with two. "
            f"It has {listed(table.names)}."
        )
    return places or [table.place(others[0])]


def _texts(cells: Cells, ids: list[str | int] | None) -> Texts:
    entries: list[str | tuple[str, ...]] = []
    faults = dict(cells.faults)
    for position, row in enumerate(zip(*cells.columns, strict=True)):
        if fault := next(filter(None, map(_fault, row)), None):
            faults.setdefault(position, fault)
        entries.append("" if position in faults else row[0] if len(row) == 1 else row)
    return Texts(entries, faults, ids)


def _fault(cell: Any) -> str | None:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "The text is missing."
    if not isinstance(cell, str):
        return f"The cell holds {cell!r:.60}, not text."
    if len(cell) > MAX_TEXT_CHARACTERS:
        return f"The text has {len(cell)} characters. The limit is {MAX_TEXT_CHARACTERS}."
    return None if is_utf8(cell) else f"The row {NOT_UTF8}"
