"""The columns that `--keep` copies from a table to the output. They never go to a worker.

Import this late, since pyarrow is slow to load.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.schema import MISSING_MARKS

WRITTEN = b"written"
"""The key that marks a field as text from CSV. Its value is the type that all of its cells have."""

_FORMS = {
    "int64": r"0|-?[1-9]\d{0,17}",
    "double": r"-?(0|[1-9]\d{0,14})(\.\d{1,20})?([eE][-+]\d\d?)?",
    "bool": "true|false|True|False|TRUE|FALSE",
}
"""A leading zero or a long run of digits makes a code, which a number would spoil."""


class Kept:
    """An Arrow table with a row for each row of a job, or for each record of some results."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.names: list[str] = table.column_names

    @classmethod
    def joined(cls, tables: Sequence[Any]) -> Kept:
        """A column whose pieces have no type in common becomes text."""
        fields, columns = [], []
        for name in tables[0].column_names:
            parts = [table[name] for table in tables]
            try:
                schemas = [pa.schema({name: kind}) for kind in {part.type for part in parts}]
                kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
                parts = [part.cast(kind) for part in parts]
            except pa.ArrowException:
                kind, parts = pa.string(), [pa.chunked_array([_as_text(part)]) for part in parts]
            columns.append(pa.chunked_array([x for part in parts for x in part.chunks], kind))
            is_written = any(WRITTEN in (table.field(name).metadata or {}) for table in tables)
            form = {WRITTEN: _form(columns[-1].cast(pa.string()))} if is_written else None
            fields.append(pa.field(name, kind, metadata=form))
        return cls(pa.Table.from_arrays(columns, schema=pa.schema(fields)))

    @classmethod
    def from_bytes(cls, packed: Any) -> Kept:
        return cls(pa.ipc.open_stream(pa.py_buffer(packed)).read_all())

    def to_bytes(self) -> memoryview:
        with pa.ipc.new_stream(stream := pa.BufferOutputStream(), self.table.schema) as writer:
            writer.write_table(self.table)
        return memoryview(stream.getvalue())

    def part(self, start: int, stop: int) -> Kept:
        return Kept(self.table.slice(start, stop - start))

    def of(self, rows: Array) -> Kept:
        """Some rows, which may repeat. Only the stretch that they lie in is read."""
        first, last = (int(rows.min()), int(rows.max())) if len(rows) else (0, -1)
        stretch = self.part(first, last + 1)
        return stretch if (np.diff(rows) == 1).all() else Kept(stretch.table.take(rows - first))

    def column(self, name: str) -> Any:
        """In its own type."""
        cells, form = self.table[name], (self.table.field(name).metadata or {}).get(WRITTEN)
        if not form:
            return cells
        gaps = pa.nulls(len(cells), cells.type)  # With a scalar, an old Arrow garbles sliced text.
        return pc.if_else(_is_missing(cells), gaps, cells).cast(form.decode())

    def values(self, name: str) -> list[Any]:
        """As Python's own values. A float32 has only the digits that it needs."""
        if (cells := self.column(name)).type == pa.float32():
            cells = cells.cast(pa.string()).cast(pa.float64())
        return _values(cells)

    def texts(self, name: str) -> list[str | None]:
        """Cells from CSV are as they were written."""
        return list(_as_text(self.table[name]).to_pylist())

    def is_number(self, name: str) -> bool:
        kind = self.part(0, 0).column(name).type
        tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
        return any(test(kind) for test in tests)

    def array(self, name: str) -> Array:
        """Without objects. A gap is NaN, NaT or "", so integers and truths with gaps are floats."""
        cells = self.column(name)
        if pa.types.is_boolean(cells.type) and cells.null_count:
            cells = cells.cast(pa.float32())
        array: Array = cells.to_numpy()
        return (
            np.array([x or "" for x in self.texts(name)], str) if array.dtype.hasobject else array
        )


def _is_missing(cells: Any) -> Any:
    return pc.is_in(cells, pa.array(MISSING_MARKS))


def _form(cells: Any) -> str:
    """The type that a whole column of CSV is written in, or "" for text."""
    missing = _is_missing(cells)
    for kind, form in {} if pc.all(missing).as_py() else _FORMS.items():
        parts = (cells.slice(0, 1000), cells)  # Most columns that do not fit show it early.
        fits = (
            pc.or_(pc.match_substring_regex(x, f"^({form})$"), missing[: len(x)]) for x in parts
        )
        if all(pc.all(x).as_py() for x in fits):
            return kind
    return ""


def _values(cells: Any) -> list[Any]:
    if getattr(cells.type, "unit", None) == "ns":  # Python's own times stop at microseconds.
        cells = cells.cast(pa.string())
    return list(cells.to_pylist())


def _as_text(cells: Any) -> Any:
    try:
        return cells.cast(pa.large_string()).combine_chunks().cast(pa.string())
    except pa.ArrowException:
        return text_array(_values(cells))


def text_array(values: Sequence[Any]) -> Any:
    """What is not text already is written as JSON."""
    return pa.array(
        [x if x is None or isinstance(x, str) else json.dumps(x, default=str) for x in values],
        pa.string(),
    )
