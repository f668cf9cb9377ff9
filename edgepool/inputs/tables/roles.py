"""Decides which of a table's columns feed which of a model's inputs."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edgepool.inputs.tables.numbers import as_number, is_missing, is_truth
from edgepool.inputs.tables.table import ColumnCells, Table, listed, same_name, split_name
from edgepool.ops.compiler.tensor import Shape
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import Port
from edgepool.options import JobOptions

_INDEX = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__|__null_dask_index__|\.\.\.1")
_KEY = re.compile(
    r"(?i:(.*[ _.])?id|u?uid|idx|index|key|level_0|row[ _.]?(id|no|num|number|names?)?)"
    r"|.*[a-z]I[Dd]|(?i:id[ _.].*|#|n[or]\.?|serial|(user|customer|patient|sample|item|order)id)"
)
_SAMPLED_ROWS, _SAMPLED_CELLS = 100, 100_000
_TELLING_ROWS = 10


class Feed(NamedTuple):
    """The columns that fill a row of one input, with the number of values in a cell of each."""

    columns: Sequence[tuple[str, int]]
    shape: Shape


def is_index(name: str, table: Table) -> bool:
    """Whether the column holds the row labels that pandas, Dask or R saved."""
    return name in table.index or bool(_INDEX.fullmatch(name))


def free_names(table: Table, options: JobOptions) -> list[str]:
    """The columns that may feed the model although `--column` does not name them."""
    taken = {*table.named(options.drop), options.id_column and table.place(options.id_column)}
    return [x for i, x in enumerate(table.names) if i not in taken and not is_index(x, table)]


def not_kept(table: Table, names: Iterable[str], options: JobOptions) -> list[str]:
    kept = {table.names[at] for at in table.named(x for x in options.keep if x != "all")}
    return [name for name in names if name not in kept]


def feeds(table: Table, ports: Sequence[Port], options: JobOptions) -> dict[Port, Feed]:
    """Empty if the table has no rows to go by."""
    named = [part for name in options.column for part in split_name(name, table.names)]
    free = free_names(table, options)
    candidates = [table.names[table.place(name)] for name in named] or free
    if not (sample := _sample(table, candidates)):
        return {}
    widths = {name: _width(cells) for name, cells in sample.items()}
    if len(ports) > 1:
        chosen = _by_name(table, ports, candidates)
    elif named:
        chosen = {ports[0]: candidates}
    else:
        chosen = {ports[0]: _likeliest(ports[0], widths, not_kept(table, free, options))}
    found = {}
    for port, names in chosen.items():
        columns = [(name, 1 if port.is_text else widths[name] or 1) for name in names]
        count = sum(width for _, width in columns)
        if (shape := _row_shape(port, count, bool(named) or len(names) == 1)) is None:
            raise InputError(
                f"The input {port.name!r} is {port}, but a row of {table.path} has {count} "
                f"values, in {listed(names)}. Choose columns with --column or --drop, and name a "
                "column of keys with --id-column."
            )
        is_empty = port.schema and not any(len(sample[name]) for name in names)
        if not (port.is_text or is_empty or any(widths[name] for name in names)):
            raise InputError(f"{table.path} has no numbers in {listed(names)}.")
        if not named:
            _check_choice(table, port, {x: sample[x] for x in names if widths[x]}, names == free)
        found[port] = Feed(columns, shape)
    return found


def _sample(table: Table, names: Sequence[str]) -> dict[str, ColumnCells]:
    """Each column's first cells that are not missing, however far down they are."""
    sample: dict[str, ColumnCells] = {}
    rows = min(_SAMPLED_CELLS // max(len(names), 1) + 1, _SAMPLED_ROWS)
    places = list(map(table.place, names))
    for columns, *_ in table.read(places, set(places)) if places else ():
        for name, cells in zip(names, columns, strict=True):
            if not len(sample.get(name, ())):
                is_array = isinstance(cells, np.ndarray)
                present = (cell for cell in cells if not is_missing(cell))
                sample[name] = cells[:rows] if is_array else list(itertools.islice(present, rows))
        if all(map(len, sample.values())):
            break
    return sample


def _by_name(table: Table, ports: Sequence[Port], names: list[str]) -> dict[Port, list[str]]:
    chosen = {
        port: [name for name in names if same_name(name, port.name)]
        or [name for name in names if same_name(_as_exported(name), port.name)]
        for port in ports
    }
    if not all(chosen.values()):
        raise InputError(
            f"The model's inputs are {listed([port.name for port in ports])}, but {table.path} "
            f"has {listed(names)}. Name a column after each input, or use --constant."
        )
    return chosen


def _as_exported(name: str) -> str:
    """The name that scikit-learn's exporter gives to the input for a DataFrame's column."""
    return re.sub(r"^(?=\d)|[^\w+]", "_", name)


def _likeliest(port: Port, widths: Mapping[str, int], unkept: Sequence[str]) -> list[str]:
    """The first choice that fits: all columns, those of the input's type, or that of its name.

    A column that is kept for the output feeds the model only if the others are too few.
    """
    every = list(widths)
    numeric = [name for name in widths if bool(widths[name]) != port.is_text]
    own = [name for name in widths if same_name(name, port.name)]
    fewer = [name for name in numeric if name in unkept] if len(unkept) < len(every) else []
    for names in [fewer, every, numeric, own] if _has_fixed_row(port) else [own or numeric]:
        count = sum(widths[name] or 1 for name in names)
        if names and _row_shape(port, count, len(names) == 1) is not None:
            return names
    return every


def _check_choice(
    table: Table, port: Port, sample: Mapping[str, ColumnCells], is_all: bool
) -> None:
    """Refuses columns that the user did not name, if they may hold ids or be out of order.

    Ids count up, or are named so. If the model needs every column there is, it may take a grid, in
    which several columns climb evenly, or codes: whole numbers, or values that mostly repeat.
    """
    steps = {name: step for name, cells in sample.items() if (step := _step(cells))}
    is_needed = is_all and _has_fixed_row(port)
    may_count = len(sample) == 1 or (is_needed and len(steps) > 1)
    for name, cells in sample.items():
        counts = steps.get(name) == 1 and not (may_count or (as_number(str(cells[0])) or 0) % 1)
        is_key = counts or bool(_KEY.fullmatch(name))
        if is_key and is_needed:
            is_key = "int" not in (port.dtype or "") and len(set(map(str, cells))) > len(cells) / 2
        if is_key and not any(same_name(x, port.name) for x in (name, _as_exported(name))):
            raise InputError(
                f"The column {name!r} of {table.path} looks like ids, but would be fed to the "
                "model. Name it with --id-column, or name the model's columns with --column."
            )
    if len(sample) > 1 and not table.is_ordered:
        raise InputError(
            f"The keys in {table.path} have no order, and the input {port.name!r} needs "
            f"one. Name {listed(list(sample))} with --column, as the model takes them."
        )


def _step(cells: ColumnCells) -> float:
    """How much nearly every cell adds to the one before, or 0 if that varies."""
    if len(cells) < _TELLING_ROWS or np.ndim(cells[0]):
        return 0
    steps = np.diff([as_number(str(cell)) or 0.0 for cell in cells])
    usual = float(np.sort(steps)[len(steps) // 2])
    return usual if np.isclose(steps, usual).mean() >= 0.9 else 0


def _width(cells: ColumnCells) -> int:
    """How many numbers most cells hold, or 0 for a column of text."""
    if isinstance(cells, np.ndarray):
        return math.prod(cells.shape[1:])
    return int(np.bincount([count for cell in cells if (count := _count(cell))] or [0]).argmax())


def _count(cell: Any) -> int:
    if isinstance(cell, np.ndarray):
        return cell.size
    if isinstance(cell, list):
        return sum(_count(entry) or is_missing(entry) for entry in cell)
    if isinstance(cell, str):
        return as_number(cell) is not None or is_truth(cell)
    return hasattr(cell, "__float__")


def _has_fixed_row(port: Port) -> bool:
    return port.dims is not None and all(isinstance(n, int) for n in port.dims[1:])


def _row_shape(port: Port, count: int, may_be_open: bool) -> Shape | None:
    """`count` values fill a row of the input, or else all of an input with no batch axis.

    An open first axis is usually the batch's, so it takes the values only if it `may_be_open`.
    """
    dims = (None, None) if port.dims is None else port.dims
    shape = _filled(dims[1:], count)
    is_whole = dims and (isinstance(dims[0], int) or (may_be_open and len(dims) == 1))
    return _filled(dims, count) if shape is None and is_whole else shape


def _filled(dims: Sequence[Any], count: int) -> Shape | None:
    """The one open size takes what is left."""
    fixed = math.prod(n for n in dims if isinstance(n, int))
    open_sizes = sum(not isinstance(n, int) for n in dims)
    if open_sizes > 1 or not fixed or count % fixed or (not open_sizes and count != fixed):
        return None
    return tuple(n if isinstance(n, int) else count // fixed for n in dims)


def takes_one_value(port: Port) -> bool:
    dims = (None, None) if port.dims is None else port.dims
    return all(n == 1 or (axis == 0 and not isinstance(n, int)) for axis, n in enumerate(dims))
