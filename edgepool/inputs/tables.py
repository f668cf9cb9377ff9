"""Opens a table by its suffix, and reads JSON Lines, Parquet and plain lines."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgepool.extras import needs_extra
from edgepool.inputs.csv_table import csv_table
from edgepool.inputs.table import Cells, Table, chunk_rows
from edgepool.inputs.text_files import open_text, printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *PARQUET_SUFFIXES)
_SAMPLED_LINES = 200


def open_table(path: Path, wanted: Sequence[str], values: int | None) -> Table:
    """As `csv_table`. For text with no columns `wanted`, a file of any other kind is lines."""
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        return _json_table(path)
    if suffix in PARQUET_SUFFIXES:
        with _parquet_file(path) as file:
            names = file.schema_arrow.names
        return Table(path, names, functools.partial(_read_parquet, path, names))
    if suffix in CSV_SUFFIXES or wanted or values != 0:
        return csv_table(path, wanted, values)
    return Table(path, ["line"], lambda places: _read_lines(path))


def selected(
    table: Table, places: Sequence[int], id_column: str | None, limit: int | None
) -> Iterator[tuple[Cells, list[str | int] | None]]:
    """The first `limit` rows of some columns, with their ids."""
    keys = [] if id_column is None else [table.place(id_column)]
    for columns, faults in table.read([*places, *keys]):
        columns = [column[:limit] for column in columns]
        count = len(columns[0])
        cells = Cells(columns[: len(places)], {i: why for i, why in faults.items() if i < count})
        yield cells, _ids(columns[-1]) if keys else None
        if limit is not None and not (limit := limit - count):
            return


def _ids(column: Sequence[Any] | Array) -> list[str | int]:
    values = column.tolist() if isinstance(column, np.ndarray) else column
    return [
        x if type(x) is int and -(2**63) <= x < 2**63 else printable("" if x is None else str(x))
        for x in values
    ]


def _in_chunks(entries: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while chunk := list(itertools.islice(entries, size)):
        yield chunk


def _read_lines(path: Path) -> Iterator[Cells]:
    return (Cells([chunk], {}) for chunk in _in_chunks(_lines(path), chunk_rows(1)))


def _lines(path: Path) -> Iterator[str]:
    """A blank line is a row, so that row numbers are line numbers, unless only blanks follow."""
    blanks = 0
    with open_text(path) as file:
        for line in file:
            if line.isspace():
                blanks += 1
                continue
            yield from itertools.repeat("", blanks)
            yield line.removesuffix("\n")
            blanks = 0


def _json_table(path: Path) -> Table:
    sample = list(itertools.islice(_json_objects(path), _SAMPLED_LINES))
    objects = [entry for entry in sample if isinstance(entry, dict)]
    if not objects:
        cause = f"{sample[0]} Write one JSON object on each line." if sample else "It is empty."
        raise InputError(f"{path} has no rows. {cause}")
    names = list(dict.fromkeys(name for entry in objects for name in entry))

    def read(places: Sequence[int]) -> Iterator[Cells]:
        for chunk in _in_chunks(_json_objects(path), chunk_rows(len(names)) // 8 + 1):
            faults = {i: entry for i, entry in enumerate(chunk) if isinstance(entry, str)}
            rows: list[dict[str, Any]] = [
                {} if isinstance(entry, str) else entry for entry in chunk
            ]
            yield Cells([[row.get(names[place]) for row in rows] for place in places], faults)

    return Table(path, names, read, is_ordered=False)


def _json_objects(path: Path) -> Iterator[dict[str, Any] | str]:
    """Each line's object, or what is wrong with it."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield f"Line {number} is not JSON: {getattr(error, 'msg', error)}."
            else:
                yield value if isinstance(value, dict) else f"Line {number} is not a JSON object."


@contextlib.contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    with needs_extra("parquet", str(path)):
        import pyarrow as pa
        import pyarrow.parquet as pq
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _read_parquet(path: Path, names: Sequence[str], places: Sequence[int]) -> Iterator[Cells]:
    chosen = [names[place] for place in places]
    with _parquet_file(path) as file:
        first = file.metadata.row_group(0) if file.num_row_groups else None
        values = sum(first.column(i).num_values for i in range(first.num_columns)) if first else 1
        size = 4 * chunk_rows(values // max(first.num_rows, 1) if first else 1)
        for batch in file.iter_batches(size, columns=list(set(chosen)), use_threads=False):
            if batch.num_rows:
                yield Cells([_cells(batch.column(name)) for name in chosen], {})


def _cells(column: Any) -> Sequence[Any] | Array:
    """An array where the column holds numbers, or equally long lists of them, and no nulls."""
    from pyarrow import types

    if getattr(column.type, "unit", None) == "ns":  # Python's own times stop at microseconds.
        column = column.cast("string")
    values, shape = column, [len(column)]
    while hasattr(values, "value_lengths") and not values.null_count:
        lengths = np.unique(values.value_lengths().to_numpy())
        if len(lengths) != 1:
            break
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    if values.null_count or not (types.is_integer(values.type) or types.is_floating(values.type)):
        cells: list[Any] = column.to_pylist()
        return cells
    array: Array = values.to_numpy().reshape(shape)
    return array
