"""A table's columns as a model's inputs."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgepool.inputs.arrays import typed_batch
from edgepool.inputs.spool import Parsed
from edgepool.inputs.tables.numbers import Numbers, is_missing
from edgepool.inputs.tables.opening import Tables
from edgepool.inputs.tables.roles import Feed, feeds, takes_one_value
from edgepool.inputs.tables.table import Cells, ColumnCells, Table
from edgepool.inputs.tables.totals import Totals
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import Port
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions


class _Column(NamedTuple):
    """`width` is the number of values in a cell, and `kind` is NumPy's letter for their type."""

    port: Port
    name: str
    width: int
    kind: str
    is_optional: bool


class Features:
    """Reads tables one after another. The first decides which columns feed which input."""

    def __init__(self, ports: Sequence[Port], options: JobOptions) -> None:
        self._ports = ports
        self._options = options
        self.feeds: dict[Port, Feed] = {}

    def parse(self, tables: Tables) -> Iterator[Parsed]:
        options, ports = self._options, self._ports
        columns = options.column or ([port.name for port in ports] if len(ports) > 1 else [])
        values = 1 if len(ports) == 1 and takes_one_value(ports[0]) else None
        schema = ports[0].schema if len(ports) == 1 else None
        categories = set(schema.vocabulary or ()) - {""} if schema else ()
        for table in tables.opened(columns, values, categories):
            self.feeds = self.feeds or feeds(table, ports, options)
            if self.feeds:
                yield from self._rows(table, tables)

    @functools.cached_property
    def _columns(self) -> list[_Column]:
        found = []
        for port, feed in self.feeds.items():
            kind = "U" if port.is_text else np.dtype(port.dtype).kind
            optional, start = set(port.schema.optional if port.schema else ()), 0
            for name, width in feed.columns:
                is_optional = optional.issuperset(range(start, start := start + width))
                found.append(_Column(port, name, width, kind, is_optional))
        return found

    def _numeric(self, cells: Cells) -> list[ColumnCells]:
        return [x for x, own in zip(cells.columns, self._columns, strict=True) if own.kind != "U"]

    def _rows(self, table: Table, tables: Tables) -> Iterator[Parsed]:
        places = [table.place(own.name) for own in self._columns]
        placed = list(zip(places, self._columns, strict=True))
        table.optional = {place for place, own in placed if own.is_optional}
        reals = {place for place, own in placed if own.kind == "f" and table.delimiter}
        numbers = Numbers(table.path, self._options.decimal, table.delimiter)
        if reals:
            for first in itertools.islice(
                table.read(places, reals if numbers.reads_points else ()), 1
            ):
                numbers.learn(self._numeric(first))
        reals = reals if numbers.reads_points else set()
        totals = Totals(table.labels(), tables.left) if table.may_have_totals else None
        for cells, ids in table.selected(places, self._options.id_column, tables.left, reals):
            yield Parsed(self._batch(cells, tables.count, numbers, totals), ids)
            tables.counts[table] += cells.length
        if totals and totals.are_first():
            raise InputError(
                f"The first row of {table.path} holds the totals of the others. Remove it, or if "
                "it is data, give --no-totals."
            )

    def _batch(self, cells: Cells, start: int, numbers: Numbers, totals: Totals | None) -> Batch:
        values, faults = self._values(cells, numbers)
        if totals:
            numeric = [x for port, x in values.items() if not port.is_text]
            faults = totals.faults(cells._replace(faults=faults), numeric)
        arrays = {port: x.reshape(len(x), *self.feeds[port].shape) for port, x in values.items()}
        return typed_batch(np.arange(start, start + cells.length), arrays, faults, self._names)

    @functools.cached_property
    def _names(self) -> dict[Port, list[str]]:
        """The column that each value of a row comes from."""
        return {
            port: [name for name, width in feed.columns for _ in range(width)]
            for port, feed in self.feeds.items()
        }

    def _values(self, cells: Cells, numbers: Numbers) -> tuple[dict[Port, Array], dict[int, str]]:
        """Each input's flat rows, in a wide type, so that a value too large for it is noticed."""
        numbers.learn(self._numeric(cells))
        faults = dict(cells.faults)
        parts: dict[Port, list[Array]] = {port: [] for port in self.feeds}
        for own, column in zip(self._columns, cells.columns, strict=True):
            values, bad = _converted(own, column, numbers)
            if values.shape[1] != own.width:
                wrong = f"holds {values.shape[1]} values, not {own.width}"
                bad = dict.fromkeys(range(cells.length), wrong) | bad
                values = np.zeros((cells.length, own.width), values.dtype)
            for position, why in bad.items():
                faults.setdefault(position, printable(f"The column {own.name!r} {why}."))
            parts[own.port].append(values)
        wide = {"f": np.float64, "b": np.bool_}
        types = {port: wide.get(np.dtype(port.dtype).kind, np.int64) for port in parts}
        return {port: _side_by_side(arrays, types[port]) for port, arrays in parts.items()}, faults


def _side_by_side(arrays: Sequence[Array], dtype: type) -> Array:
    """A lone array is not copied, since its rows may have millions of values."""
    if len(arrays) == 1:
        return arrays[0].astype(dtype, copy=False)
    return np.concatenate(arrays, axis=1, dtype=dtype, casting="unsafe")


def _converted(own: _Column, cells: ColumnCells, numbers: Numbers) -> tuple[Array, dict[int, str]]:
    """One row of values for each cell, and what is wrong with some of them."""
    if own.port.schema and own.port.is_text:
        texts = (cell if cell is None else str(cell) for cell in cells)
        return own.port.schema.encode(texts)[:, np.newaxis], {}
    values, bad = numbers.convert(cells, own.kind != "f")
    for position in list(bad) if own.is_optional else ():
        if is_missing(cell := cells[position]) and "inf" not in str(cell).lower():
            values[position] = np.nan if own.kind == "f" else 0
            del bad[position]
    return values, bad
