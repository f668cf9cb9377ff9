"""A DataFrame of pandas or Polars, or a table of PyArrow, read as a Parquet file is."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from edgepool.inputs.tables.parquet import as_cells
from edgepool.inputs.tables.table import Cells, Table

_CHUNK_ROWS = 2**14


class FrameTable(Table):
    """A pandas index that has a name is a column too, which is not fed to the model unasked.

    A list holds a dict or a Series for each row.
    """

    may_have_totals = False

    def __init__(self, frame: Any, id_column: str | None = None) -> None:
        if isinstance(frame, list):
            self.is_ordered = not any(isinstance(row, Mapping) for row in frame)
            rows: list[Any] = [row if hasattr(row, "keys") else {} for row in frame]
            names = list(dict.fromkeys(name for row in rows for name in row.keys()))  # noqa: SIM118
            self._columns = [[_plain(row.get(name)) for row in rows] for name in names]
        elif hasattr(frame, "iloc"):
            if id_column == "index" and frame.index.names == [None]:
                frame = frame.rename_axis(id_column)
            levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
            self._columns = [column for _, column in frame.items()]
            self._columns += [frame.index.get_level_values(x).to_series() for x in levels]
            names, self.index = [*frame.columns, *levels], list(map(str, levels))
        else:
            frame = pa.table(frame)
            self._columns, names = frame.columns, frame.column_names
        self._count = len(frame)
        super().__init__(Path("the table"), list(map(str, names)))

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        for columns in self.stored(places):
            yield Cells([as_cells(x) if isinstance(x, pa.Array) else x for x in columns], {})

    def stored(self, places: Sequence[int]) -> Iterator[Sequence[Any]]:
        for start in range(0, self._count, _CHUNK_ROWS):
            yield [_chunk(self._columns[place], start) for place in places]


def _plain(cell: Any) -> Any:
    """In Python's own types, with None for NaN and pandas' NA, as JSON Lines has it."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    is_na = type(cell).__name__ == "NAType" or (isinstance(cell, float) and math.isnan(cell))
    return None if is_na else cell


def _chunk(column: Any, start: int) -> Any:
    """An Arrow array, or a list where pandas holds objects of several types."""
    if isinstance(column, list):
        return column[start : start + _CHUNK_ROWS]
    if hasattr(column, "iloc"):
        column = column.iloc[start : start + _CHUNK_ROWS]
        if str(column.dtype).startswith(("period", "interval")):  # Arrow would count a period.
            column = column.astype("string")
        try:
            cells = pa.array(column)
        except (pa.ArrowException, OverflowError, UnicodeError):
            return column.astype(object).where(column.notna(), None).tolist()
    else:
        cells = column.slice(start, _CHUNK_ROWS)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
