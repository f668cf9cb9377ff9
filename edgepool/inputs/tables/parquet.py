"""Streams a Parquet file's columns, once it is clear that they do not expand without bound."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from edgepool.inputs.tables.table import Cells, ColumnCells, Table, chunk_rows
from edgepool.ops.errors import InputError

MAX_EXPANSION = 1000
"""How many times its stored size a file may decode to, once that passes `_FREE_BYTES`."""

_MAX_COMPRESSION = 200
_FREE_BYTES = 2**27
_CHUNK_BYTES = 2**26
_VALUE_BYTES = 8


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            super().__init__(path, (schema := file.schema_arrow).names)
            pandas = json.loads((schema.metadata or {}).get(b"pandas", "{}"))
        self.index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]
        first = (self.index or self.names)[:1]  # pandas shows its index first, but saves it last.
        self._labels = [
            place
            for place, field in enumerate(schema)
            if [field.name] == first and "string" in str(field.type) and not field.type.num_fields
        ]

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        return (Cells(list(map(as_cells, columns)), {}) for columns in self.stored(places))

    def labels(self) -> Iterator[str | None]:
        for (cells,) in self.stored(self._labels) if len(self._labels) == 1 else ():
            yield from cells.to_pylist()

    def stored(self, places: Sequence[int]) -> Iterator[Sequence[Any]]:
        chosen = [self.names[place] for place in places]
        with _opened(self.path) as file:
            for batch in self._batches(file, list(set(chosen))):
                yield [batch.column(name) for name in chosen]

    def _batches(self, file: Any, columns: list[str]) -> Iterator[Any]:
        """Each row group is measured before it is reached, and large rows make batches smaller."""
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in columns]
        sizes = [sum(self._declared_bytes(file, x, leaf) for leaf in leaves) for x in groups]
        most = MAX_EXPANSION * self.path.stat().st_size
        self._check(total := sum(sizes), most)
        size = _usual_rows(groups[0]) if groups else 1
        batches, unmeasured = None, iter(enumerate(groups))
        measured = given = position = 0
        while given < file.metadata.num_rows:
            while measured < given + size and (entry := next(unmeasured, None)):
                number, group = entry
                texts = sum(self._dictionary_bytes(file, number, leaf) for leaf in leaves)
                self._check(total := total + texts, most)
                self._check(row_bytes := (sizes[number] + texts) // max(group.num_rows, 1), 0)
                while size > 1 and size * row_bytes > _CHUNK_BYTES:
                    size, batches = size // 2, None
                measured += group.num_rows
            if batches is None:
                batches, position = file.iter_batches(size, columns=columns, use_threads=False), 0
            if (batch := next(batches, None)) is None:
                return
            if (position := position + batch.num_rows) > given:
                yield batch.slice(batch.num_rows - (position - given))
                given = position

    def _declared_bytes(self, file: Any, group: Any, leaf: int) -> int:
        """What one column of a row group decodes to, by the footer."""
        chunk, column = group.column(leaf), file.schema.column(leaf)
        stored, unpacked = chunk.total_compressed_size, chunk.total_uncompressed_size
        self._check(unpacked, _MAX_COMPRESSION * stored, _CHUNK_BYTES // 2)
        size: int = max(unpacked, chunk.num_values * max(column.length, _VALUE_BYTES))
        if column.max_repetition_level:  # All of the values may be in one row's list.
            self._check(size, 10 * MAX_EXPANSION * stored)
        return size

    def _dictionary_bytes(self, file: Any, group: int, leaf: int) -> int:
        """The footer counts a string once, however many cells repeat it."""
        chunk = file.metadata.row_group(group).column(leaf)
        is_coded = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        if not is_coded or chunk.total_uncompressed_size > _CHUNK_BYTES // 2:
            return 0
        options = {"metadata": file.metadata, "read_dictionary": [chunk.path_in_schema]}
        with _opened(self.path, **options) as coded:
            cells = coded.reader.read_row_group(group, [leaf], use_threads=False).column(0)
        return sum(map(_text_bytes, cells.chunks))

    def _check(self, size: int, limit: int, free: int = _FREE_BYTES) -> None:
        if size > max(limit, free):
            raise InputError(
                f"{self.path} has {self.path.stat().st_size:,} bytes, but expands to "
                f"{size >> 20:,} MiB or more, which is past the limit. If that is meant, save it "
                "in smaller rows, without compression or a dictionary."
            )


@contextlib.contextmanager
def _opened(path: Path, **options: Any) -> Iterator[Any]:
    try:
        with pq.ParquetFile(
            os.fspath(path), buffer_size=2**20, pre_buffer=False, **options
        ) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _usual_rows(group: Any) -> int:
    values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
    return 4 * chunk_rows(values // max(group.num_rows, 1))


def _text_bytes(cells: Any) -> int:
    """The size of the strings that a dictionary's indices stand for, at any depth."""
    import pyarrow.compute as pc

    while pa.types.is_nested(cells.type):
        cells = cells.field(0) if pa.types.is_struct(cells.type) else cells.values
    if not pa.types.is_dictionary(cells.type):
        return int(cells.nbytes)
    return int(pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0)


def as_cells(column: Any) -> ColumnCells:
    """An array where the column holds numbers, or equally long lists of them, and no nulls."""
    if getattr(column.type, "unit", None) == "ns":  # Python's own times stop at microseconds.
        column = column.cast("string")
    values, shape = column, [len(column)]
    while hasattr(values, "value_lengths") and not values.null_count:
        lengths = np.unique(values.value_lengths().to_numpy())
        if len(lengths) != 1:
            break
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if is_numeric and not values.null_count:
        return np.asarray(values.to_numpy()).reshape(shape)
    return list(column.to_pylist())
