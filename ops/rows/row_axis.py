"""How a user's rows become runs of a graph, and its results become rows again.

A row runs as the graph with a first axis of 1. Between stages a column therefore holds whole
tensors of such runs, [rows, 1, ...], and `Enter` and `Leave` add and drop that axis. An input
with no batch axis, whose rank is that of a row, takes the row as it is.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array, DType, Shape, TensorInfo
from edgepool.ops.errors import InputError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.runtime.survey import Survey, survey
from edgepool.ops.wire import is_numeric, travels


def check_names(ports: Sequence[Port], given: Mapping[str, Any]) -> None:
    wanted = [port.name for port in ports]
    if set(given) != set(wanted):
        raise InputError(
            f"The model's inputs are {wanted}, but {list(given)} were given. "
            "Give one array under each of the model's names."
        )


def checked_type(port: Port, dtype: DType) -> DType:
    """The port's type, if values of `dtype` keep their meaning in it."""
    wanted = np.dtype(port.dtype or dtype)
    sources = {"f": "f", "i": "iub", "u": "iub", "b": "b"}.get(wanted.kind, "")
    if not is_numeric(dtype) or dtype.kind not in sources:
        raise InputError(
            f"The input {port.name!r} must be {port}, not {dtype}. "
            f"Scale the values as the model expects, and convert them with astype('{wanted}')."
        )
    return wanted


def encoded(port: Port, array: Array) -> Array:
    """Codes in place of text, for a port that takes it. None and NaN are missing."""
    if port.schema and "float" in (port.dtype or "") and array.dtype.kind in "iub":
        return array.astype(port.dtype)  # A table model's counts need no scaling.
    if not (port.schema and port.schema.is_text):
        return array
    cells = [None if cell != cell else cell for cell in array.ravel().tolist()]
    if array.dtype.kind not in "UOT" or not set(map(type, cells)) <= {str, np.str_, type(None)}:
        raise InputError(f"The input {port.name!r} must be {port}. Convert it with astype(str).")
    return port.schema.encode(cells).reshape(array.shape)


def check_shape(port: Port, shape: Shape, first_axis: int = 0) -> None:
    """Checks the axes from `first_axis` on."""
    dims = shape if port.dims is None else port.dims
    pairs = list(zip(dims, shape, strict=False))[first_axis:]
    if len(dims) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
        free = ", with any number of rows on the first axis" if first_axis else ""
        raise InputError(
            f"The input {port.name!r} has the shape {list(shape)}, but the model takes {port}"
            f"{free}. Reshape or transpose it to that."
        )


def narrowed(port: Port, array: Array) -> tuple[Array, list[int]]:
    """In the port's type, and the places on the first axis with values that do not fit it."""
    dtype = checked_type(port, array.dtype)
    if dtype == array.dtype:
        return array, []
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    overflows = np.isinf(result) & np.isfinite(array) if dtype.kind == "f" else result != array
    changed = np.atleast_1d(overflows)
    if not changed.any():
        return result, []
    return result, np.flatnonzero(changed.any(axis=tuple(range(1, changed.ndim)))).tolist()


def converted(port: Port, array: Array) -> Array:
    """In the port's type. Integers must fit it."""
    result, unfit = narrowed(port, array)
    if unfit and result.dtype.kind != "f":
        raise InputError(f"The input {port.name!r} has values that do not fit in {result.dtype}.")
    return result


@travels
@immutable
class Enter:
    """Gives each row its first axis. A model that only works on a fixed batch gets `copies`."""

    ports: tuple[Port, ...]
    copies: int = 1

    def apply(self, batch: Batch) -> Batch:
        entered = {port.name: self._column(port, batch.columns[port.name]) for port in self.ports}
        return batch.with_columns({**batch.columns, **entered})

    def info(self, port: Port, row: TensorInfo) -> TensorInfo:
        """Checks one row, and says what the graph sees of it."""
        dtype = checked_type(port, row.dtype)
        if _takes_whole(port, row):
            return TensorInfo(dtype, row.shape)
        check_shape(port, (1, *row.shape), first_axis=1)
        return TensorInfo(dtype, (self.copies, *row.shape))

    def _column(self, port: Port, column: Column) -> Column:
        if not isinstance(column, np.ndarray):
            runs = itertools.groupby(map(np.asarray, column), TensorInfo.of)
            return [row for _, run in runs for row in self._column(port, np.array([*run]))]
        shape = self.info(port, TensorInfo(column.dtype, column.shape[1:])).shape
        rows = converted(port, column)
        if shape == column.shape[1:]:
            return rows
        rows = rows[:, np.newaxis]
        return rows if self.copies == 1 else np.broadcast_to(rows, (len(rows), *shape))


def _takes_whole(port: Port, row: TensorInfo) -> bool:
    """Whether the row fits the input with no first axis added."""
    if port.dims is None or len(port.dims) != len(row.shape):
        return False
    return all(d == n for d, n in zip(port.dims, row.shape, strict=True) if isinstance(d, int))


@travels
@immutable
class Leave:
    """Drops the first axis of those outputs that have one entry a row on it.

    They were picked at one sample shape. At another that axis may have grown, and then it stays.
    """

    names: tuple[str, ...]
    copies: int = 1

    def apply(self, batch: Batch) -> Batch:
        left = {name: self._column(batch.columns[name]) for name in self.names}
        return batch.with_columns({**batch.columns, **left})

    def _column(self, column: Column) -> Column:
        if not isinstance(column, np.ndarray):
            return [self._column(np.asarray(row)[np.newaxis])[0] for row in column]
        return column[:, 0] if column.shape[1:2] == (self.copies,) else column


def row_form(graph: FrozenGraph, rows: Mapping[str, TensorInfo]) -> tuple[Enter, Survey, Leave]:
    """Checks the type and shape of one row of each input, and works out how such rows run."""
    check_names(graph.inputs, rows)
    batched = [port for port in graph.inputs if not _takes_whole(port, rows[port.name])]
    fixed = {p.dims[0] for p in batched if p.dims and isinstance(p.dims[0], int)} - {0, 1}
    copies = fixed.pop() if len(fixed) == 1 else 1
    try:
        enter, found = _entered(graph, rows, 1)
        if copies == 1 or all(_leads_with(found, port) == 1 for port in graph.outputs):
            return enter, found, _leave(graph, found, 1)
    except ShapeError:
        if copies == 1:
            raise
    enter, found = _entered(graph, rows, copies)
    if not found.depends_on_data and all(_leads_with(found, p) != copies for p in graph.outputs):
        raise InputError(
            f"The model has no batch axis, so its input {batched[0].name!r} ({batched[0]}) is one "
            "row. Stack the rows along a new first axis."
        )
    return enter, found, _leave(graph, found, copies)


def _entered(
    graph: FrozenGraph, rows: Mapping[str, TensorInfo], copies: int
) -> tuple[Enter, Survey]:
    enter = Enter(graph.inputs, copies)
    return enter, survey(graph, {p.name: enter.info(p, rows[p.name]) for p in graph.inputs})


def _leads_with(found: Survey, port: Port) -> int | None:
    info = found.tensors.get(port.name)
    return info.shape[0] if info and info.shape else None


def _leave(graph: FrozenGraph, found: Survey, copies: int) -> Leave:
    batch_sizes = {copies, *(port.dims[0] for port in graph.inputs if port.dims)} - {None}

    def is_batched(port: Port) -> bool:
        if found.depends_on_data:  # A surveyed size of 1 may be a guess at a count of detections.
            return bool(port.dims and port.dims[0] in batch_sizes)
        return _leads_with(found, port) == copies

    return Leave(tuple(port.name for port in graph.outputs if is_batched(port)), copies)
