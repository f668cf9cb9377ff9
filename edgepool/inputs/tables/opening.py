"""Picks a table's reader by the file's suffix."""

from collections.abc import Sequence
from pathlib import Path

from edgepool.inputs.tables.table import Table
from edgepool.ops.errors import InputError

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *PARQUET_SUFFIXES)


def open_table(path: Path, wanted: Sequence[str], values: int | None, header: bool | None) -> Table:
    """`wanted` are the columns that the user named, and `header` is the option.

    `values` is how many numbers the model takes: 0 for text, and None if that is open.
    The readers are imported here, since pyarrow is slow to load and most jobs have no table.
    """
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        from edgepool.inputs.tables.parquet import ParquetTable

        return ParquetTable(path)
    if suffix in JSON_SUFFIXES:
        from edgepool.inputs.tables.lines import JsonLines

        return JsonLines(path, wanted)
    if suffix in CSV_SUFFIXES or wanted or values != 0:
        from edgepool.inputs.tables.csv_table import CsvTable

        return CsvTable(path, wanted, values, header)
    if header:
        raise InputError(f"{path} is read as lines of text. If it is a table, give --column.")
    from edgepool.inputs.tables.lines import TextLines

    return TextLines(path)
