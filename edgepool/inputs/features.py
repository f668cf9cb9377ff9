"""A table's numeric columns as a model's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgepool.inputs.arrays import typed_batch
from edgepool.inputs.numbers import Numbers, looks_numeric
from edgepool.inputs.spool import Parsed
from edgepool.inputs.table import Cells, Table, listed, same_name
from edgepool.inputs.tables import open_table, selected
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array, Shape
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import Port
from edgepool.ops.rows.batch import Batch
from edgepool.options import JobOptions

_INDEX_COLUMNS = ("", "Unnamed: 0", "__index_level_0__")
"""What pandas calls the row numbers that it saves."""

_SAMPLED_ROWS = 100


class Features:
    """Reads tables one after another. The first decides which columns feed which input."""

    def __init__(self, ports: Sequence[Port], options: JobOptions) -> None:
        self._ports = ports
        self._options = options
        self._columns: dict[Port, list[str]] = {}
        self._widths: dict[str, int] = {}
        are_floats = all(np.dtype(port.dtype).kind == "f" for port in ports)
        self._wants_only_reals = are_floats and not options.id_column and options.decimal != ","
        self.shapes: dict[str, Shape] = {}

    def parse(self, paths: Sequence[Path]) -> Iterator[Parsed]:
        options, start = self._options, 0
        counts = [_fixed_count(port) for port in self._ports]
        values = counts[0] if len(counts) == 1 else None
        for path in paths:
            if start == options.limit:
                return
            wanted = [*options.column, *filter(None, [options.id_column])]
            table = open_table(path, [name for name in wanted if "," not in name], values)
            if not self._columns and not self._choose(table):
                continue
            if table.read_reals and self._wants_only_reals:
                table = replace(table, read=table.read_reals)
            names = [name for names in self._columns.values() for name in names]
            numbers = Numbers(path, options.decimal, table.delimiter)
            limit = options.limit and options.limit - start
            for cells, ids in selected(
                table, list(map(table.place, names)), options.id_column, limit
            ):
                yield Parsed(self._batch(cells, numbers, start), ids)
                start += cells.length

    def _batch(self, cells: Cells, numbers: Numbers, start: int) -> Batch:
        numbers.learn(cells.columns)
        columns, faults = iter(cells.columns), dict(cells.faults)
        arrays = {}
        for port, names in self._columns.items():
            parts = []
            for name in names:
                values, bad = numbers.convert(next(columns), np.dtype(port.dtype).kind != "f")
                if values.shape[1] != (width := self._widths[name]):
                    wrong = f"holds {values.shape[1]} values, not {width}"
                    bad = dict.fromkeys(range(cells.length), wrong) | bad
                    values = np.zeros((cells.length, width), values.dtype)
                for position, why in bad.items():
                    faults.setdefault(position, printable(f"The column {name!r} {why}."))
                parts.append(values)
            joined: Array = np.concatenate(
                parts, axis=1, dtype=_parsed_type(port), casting="unsafe"
            )
            arrays[port] = joined.reshape(cells.length, *self.shapes[port.name])
        return typed_batch(np.arange(start, start + cells.length), arrays, faults)

    def _choose(self, table: Table) -> bool:
        """False if the table has no rows to go by."""
        named = [part for name in self._options.column for part in _split(name, table)]
        key = self._options.id_column and table.place(self._options.id_column)
        free = [x for i, x in enumerate(table.names) if i != key and x not in _INDEX_COLUMNS]
        candidates = [table.names[table.place(name)] for name in named] or free
        first = next(table.read(list(map(table.place, candidates))), None) if candidates else None
        if first is None:
            return False
        widths = dict(zip(candidates, map(_width, first.columns), strict=True))
        self._widths = {name: width or 1 for name, width in widths.items()}
        self._columns = self._assign(table, candidates, widths, bool(named))
        for port, names in self._columns.items():
            count = sum(self._widths[name] for name in names)
            if (shape := _row_shape(port, count)) is None:
                raise InputError(
                    f"The input {port.name!r} is {port}, but a row of {table.path} has {count} "
                    f"values, in {listed(names)}. Choose columns with --column, and name a "
                    "column of keys with --id-column."
                )
            if len(names) > 1 and not (named or table.is_ordered):
                raise InputError(
                    f"The keys in {table.path} have no order, and the input {port.name!r} needs "
                    f"one. Name {listed(names)} with --column, as the model takes them."
                )
            self.shapes[port.name] = shape
        return True

    def _assign(
        self, table: Table, candidates: list[str], widths: Mapping[str, int], named: bool
    ) -> dict[Port, list[str]]:
        ports = self._ports
        by_name = {port: [x for x in candidates if same_name(x, port.name)] for port in ports}
        if len(ports) > 1:
            if all(by_name.values()):
                return by_name
            raise InputError(
                f"The model's inputs are {listed([port.name for port in ports])}, but {table.path} "
                f"has {listed(candidates)}. Name a column after each input, or use --constant."
            )
        port = ports[0]
        numeric = [name for name in candidates if widths[name]]
        choices = [candidates] if named else [candidates, numeric, by_name[port]]
        for names in (
            choices if _fixed_count(port) else [candidates if named else by_name[port] or numeric]
        ):
            if names and _row_shape(port, sum(widths[name] or 1 for name in names)) is not None:
                if not any(widths[name] for name in names):
                    raise InputError(f"{table.path} has no numbers in {listed(names)}.")
                return {port: names}
        return {port: candidates}


def _split(name: str, table: Table) -> list[str]:
    """Names may be joined by commas."""
    return [name] if any(same_name(name, own) for own in table.names) else name.split(",")


def _width(cells: Sequence[Any] | Array) -> int:
    """How many numbers most cells hold, or 0 for a column of text."""
    if isinstance(cells, np.ndarray):
        return math.prod(cells.shape[1:])
    counts = [count for cell in cells[:_SAMPLED_ROWS] if (count := _count(cell))]
    return int(np.bincount(counts or [0]).argmax())


def _count(cell: Any) -> int:
    if isinstance(cell, list):
        return sum(map(_count, cell))
    if isinstance(cell, str):
        return looks_numeric(cell) or cell.strip().lower() in ("true", "false")
    return hasattr(cell, "__float__")


def _fixed_count(port: Port) -> int | None:
    """How many values a row has, unless the model leaves that open."""
    sizes = [
        n if isinstance(n, int) else 0 for n in ((None,) if port.dims is None else port.dims[1:])
    ]
    return math.prod(sizes) or None


def _row_shape(port: Port, count: int) -> Shape | None:
    """`count` values fill the port's row, whose one open size takes what is left."""
    dims = (None,) if port.dims is None else port.dims[1:]
    fixed = math.prod(n for n in dims if isinstance(n, int))
    open_sizes = sum(not isinstance(n, int) for n in dims)
    if open_sizes > 1 or not fixed or count % fixed or (not open_sizes and count != fixed):
        return None
    return tuple(n if isinstance(n, int) else count // fixed for n in dims)


def _parsed_type(port: Port) -> type:
    """Wide, so that a value which does not fit the port is noticed."""
    return {"f": np.float64, "b": np.bool_}.get(np.dtype(port.dtype).kind, np.int64)
