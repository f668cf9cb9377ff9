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
            super().__init__(path, file.schema_arrow.names)
            pandas = json.loads((file.schema_arrow.metadata or {}).get(b"pandas", "{}"))
        self.index = [name for name in pandas.get("index_columns", ()) if isinstance(name, str)]

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        chosen = [self.names[place] for place in places]
        with _opened(self.path) as file:
            size = self._chunk_rows(file, set(chosen))
            for batch in file.iter_batches(size, columns=list(set(chosen)), use_threads=False):
                if batch.num_rows:
                    yield Cells([_cells(batch.column(name)) for name in chosen], {})

    def _chunk_rows(self, file: Any, chosen: Collection[str]) -> int:
        """Goes by the footer's sizes, and refuses a file that expands past the limits."""
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        if not groups:
            return 1
        values = sum(groups[0].column(leaf).num_values for leaf in range(groups[0].num_columns))
        size, total = 4 * chunk_rows(values // max(groups[0].num_rows, 1)), 0
        leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] in chosen]
        for number, group in enumerate(groups):
            decoded = sum(self._decoded_bytes(file, number, leaf) for leaf in leaves)
            self._check(total := total + decoded, MAX_EXPANSION * self.path.stat().st_size)
            self._check(decoded // max(group.num_rows, 1), 0)
            size = min(
                size, max(_CHUNK_BYTES * group.num_rows // max(decoded, 1), 1) if decoded else size
            )
        return size

    def _decoded_bytes(self, file: Any, group: int, leaf: int) -> int:
        chunk, column = file.metadata.row_group(group).column(leaf), file.schema.column(leaf)
        stored, unpacked = chunk.total_compressed_size, chunk.total_uncompressed_size
        self._check(unpacked, _MAX_COMPRESSION * stored, _CHUNK_BYTES // 2)
        size: int = max(unpacked, chunk.num_values * max(column.length, _VALUE_BYTES))
        if column.max_repetition_level:  # All of the values may be in one row's list.
            self._check(size, 10 * MAX_EXPANSION * stored)
        if (
            column.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and size < _CHUNK_BYTES
        ):
            with _opened(self.path, metadata=file.metadata, read_dictionary=[column.path]) as coded:
                cells = coded.reader.read_row_group(group, [leaf], use_threads=False).column(0)
            return size + sum(map(_text_bytes, cells.chunks))
        return size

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


def _text_bytes(cells: Any) -> int:
    """The size of the strings that a dictionary's indices stand for, at any depth."""
    import pyarrow.compute as pc

    while pa.types.is_nested(cells.type):
        cells = cells.field(0) if pa.types.is_struct(cells.type) else cells.values
    if not pa.types.is_dictionary(cells.type):
        return int(cells.nbytes)
    return int(pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0)


def _cells(column: Any) -> ColumnCells:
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
    cells: ColumnCells = (
        values.to_numpy().reshape(shape)
        if is_numeric and not values.null_count
        else column.to_pylist()
    )
    return cells
