"""A table's numeric columns as a model's inputs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edgepool.inputs.arrays import typed_batch
from edgepool.inputs.spool import Parsed
from edgepool.inputs.tables.numbers import Numbers
from edgepool.inputs.tables.opening import open_table
from edgepool.inputs.tables.roles import Feed, feeds, takes_one_value
from edgepool.inputs.tables.table import Cells, Table
from edgepool.inputs.tables.totals import TOTALS, Sums
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import Port
from edgepool.options import JobOptions


class Features:
    """Reads tables one after another. The first decides which columns feed which input."""

    def __init__(self, ports: Sequence[Port], options: JobOptions) -> None:
        self._ports = ports
        self._options = options
        self.feeds: dict[Port, Feed] = {}

    def parse(self, paths: Sequence[Path]) -> Iterator[Parsed]:
        options, ports, start = self._options, self._ports, 0
        columns = options.column or ([port.name for port in ports] if len(ports) > 1 else [])
        wanted = [*columns, *filter(None, [options.id_column])]
        values = 1 if len(ports) == 1 and takes_one_value(ports[0]) else None
        for path in paths:
            if start == options.limit:
                return
            table = open_table(path, wanted, values, options.header)
            self.feeds = self.feeds or feeds(table, ports, options)
            for parsed in self._rows(table, start) if self.feeds else ():
                yield parsed
                start += len(parsed.batch) + len(parsed.batch.failures)

    def _rows(self, table: Table, start: int) -> Iterator[Parsed]:
        options = self._options
        places = [table.place(name) for feed in self.feeds.values() for name, _ in feed.columns]
        numbers, sums = Numbers(table.path, options.decimal, table.delimiter), Sums()
        reals: Sequence[int] = ()
        if table.delimiter and all(np.dtype(port.dtype).kind == "f" for port in self._ports):
            if first := next(table.read(places, set(places if numbers.reads_points else ())), None):
                numbers.learn(first.columns)
            reals = places if numbers.reads_points else ()
        limit = options.limit and options.limit - start
        for cells, ids in table.selected(places, options.id_column, limit, reals):
            values, faults = self._values(cells, numbers)
            if table.delimiter and sums.ends_with_totals(np.hstack(list(values.values()))):
                faults.setdefault(cells.length - 1, TOTALS)
            arrays = {
                port: x.reshape(len(x), *self.feeds[port].shape) for port, x in values.items()
            }
            rows = np.arange(start, start := start + cells.length)
            yield Parsed(typed_batch(rows, arrays, faults), ids)

    def _values(self, cells: Cells, numbers: Numbers) -> tuple[dict[Port, Array], dict[int, str]]:
        """Each input's flat rows, in a wide type, so that a value too large for it is noticed."""
        numbers.learn(cells.columns)
        columns, faults = iter(cells.columns), dict(cells.faults)
        arrays: dict[Port, Array] = {}
        for port, feed in self.feeds.items():
            parts, kind = [], np.dtype(port.dtype).kind
            for name, width in feed.columns:
                values, bad = numbers.convert(next(columns), kind != "f")
                if values.shape[1] != width:
                    wrong = f"holds {values.shape[1]} values, not {width}"
                    bad = dict.fromkeys(range(cells.length), wrong) | bad
                    values = np.zeros((cells.length, width), values.dtype)
                for position, why in bad.items():
                    faults.setdefault(position, printable(f"The column {name!r} {why}."))
                parts.append(values)
            wide = {"f": np.float64, "b": np.bool_}.get(kind, np.int64)
            arrays[port] = np.concatenate(parts, axis=1, dtype=wide, casting="unsafe")
        return arrays, faults
