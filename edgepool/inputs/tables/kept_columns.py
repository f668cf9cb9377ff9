"""Reads the columns that `--keep` names, into a file that is mapped and not held in memory."""

import io
import itertools
import mmap
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from edgepool.inputs.kept import WRITTEN, Kept, text_array
from edgepool.inputs.spool import keeping, nameless_file
from edgepool.inputs.tables.table import ColumnCells, Table
from edgepool.inputs.text_files import printable
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions


def kept_columns(tables: Sequence[tuple[Table, int]], options: JobOptions) -> Kept | None:
    """From each table, as many rows as it gave the job. The first says what `all` stands for."""
    tables = [(table, count) for table, count in tables if count]
    names, ends = _names(tables[0][0], options), [0]
    if not names:
        return None
    with keeping(), io.BufferedWriter(nameless_file(tables[0][0])) as file:
        for table, count in tables:
            for columns in table.stored(list(map(table.place, names))):
                piece = _piece(names, columns, bool(table.delimiter)).slice(0, count)
                ends.append(ends[-1] + file.write(Kept(piece).to_bytes()))
                if not (count := count - len(piece)):
                    break
            if count:
                raise InputError(f"{table.path} changed while it was read. Run the job again.")
        file.flush()
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return Kept.joined([Kept.from_bytes(mapped[a:b]).table for a, b in itertools.pairwise(ends)])


def _names(table: Table, options: JobOptions) -> list[str]:
    """`all` leaves out a column with no name, and an id column that the output has already."""
    places = table.named([name for name in options.keep if name != "all"])
    if "all" in options.keep:
        places = [place for place, name in enumerate(table.names) if name]
    key = options.id_column and table.place(options.id_column)
    return [table.names[at] for at in places if (at, table.names[at]) != (key, "id")]


def _piece(names: Sequence[str], columns: Sequence[Any], is_written: bool) -> Any:
    arrays = [x if isinstance(x, pa.Array) else _as_arrow(x) for x in columns]
    plain = [x.dictionary_decode() if isinstance(x, pa.DictionaryArray) else x for x in arrays]
    plain = [x.cast(pa.string()) if pa.types.is_string_view(x.type) else x for x in plain]
    marks = {WRITTEN: b""} if is_written else None
    fields = [
        pa.field(printable(name), x.type, metadata=marks)
        for name, x in zip(names, plain, strict=True)
    ]
    return pa.Table.from_arrays(plain, schema=pa.schema(fields))


def _as_arrow(cells: ColumnCells) -> Any:
    """Cells that have no type in common become text."""
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return text_array([printable(x) if isinstance(x, str) else x for x in cells])
