"""Picks a table's reader by the file's suffix."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from edgepool.inputs.tables.table import Table
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *PARQUET_SUFFIXES)


class Tables:
    """A job's tables, opened one after another. Whoever reads one adds its rows to `counts`."""

    def __init__(self, given: Sequence[Path | Table], options: JobOptions) -> None:
        self._given, self._options = given, options
        self.counts: dict[Table, int] = {}

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    @property
    def left(self) -> int | None:
        """How many more rows `--limit` allows."""
        return self._options.limit and self._options.limit - self.count

    def opened(
        self, columns: Sequence[str], values: int | None, categories: Collection[str] = ()
    ) -> Iterator[Table]:
        """For a model of text alone, a first row that has none of its `categories` is a header."""
        options = self._options
        kept = [name for name in options.keep if name != "all"]
        wanted = [*columns, *filter(None, [options.id_column]), *kept, *options.drop]
        for path in self._given:
            if self.left == 0:
                return
            header = options.header
            if categories and header is None and not wanted:
                header = not _starts_with(open_table(path, (), values, False), categories)
            table = open_table(path, wanted, values, header)
            table.may_have_totals &= options.totals is not False
            dropped = table.named(options.drop)
            if both := [x for x in table.named(options.column) if x in dropped]:
                raise InputError(f"--column and --drop both name {table.names[both[0]]!r}.")
            self.counts[table] = 0
            yield table


def _starts_with(table: Table, categories: Collection[str]) -> bool:
    first = next(table.read(range(len(table.names))), None) if table.delimiter else None
    return first is not None and any(cells[0] in categories for cells in first.columns)


def open_table(
    path: Path | Table, wanted: Sequence[str], values: int | None, header: bool | None
) -> Table:
    """`wanted` are the columns that the user named, and `header` is the option.

    `values` is how many numbers the model takes: 0 for text, and None if that is open.
    The readers are imported here, since pyarrow is slow to load and most jobs have no table.
    """
    if isinstance(path, Table):
        return path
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
