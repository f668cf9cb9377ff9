"""Tells what kind of rows a Python object holds."""

import io
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.graph.aliases import by_port_name
from edgepool.ops.graph.frozen import Port

_TAKEN = (
    "paths, arrays or a dict of them, a list of texts, PIL images, encoded photos as bytes, "
    "uint8 frames, or a DataFrame"
)


_NO_ROWS = np.ndarray, set, frozenset, io.BufferedIOBase
"""An array with no axes, a set, which has no order, and an open file, which gives its lines."""


def is_table(inputs: Any) -> bool:
    """A DataFrame of pandas or Polars, or a table of PyArrow."""
    return hasattr(inputs, "columns") and hasattr(inputs, "shape")


def as_table(inputs: Any) -> Any:
    """A Series of numbers is a table of one column, in which NaN is missing."""
    is_numbers = hasattr(inputs, "iloc") and inputs.ndim == 1 and inputs.dtype.kind in "biuf"
    return inputs.to_frame("values") if is_numbers else inputs


def are_cells(rows: Sequence[Any] | Array, ports: Sequence[Port]) -> bool:
    """Whether rows are dicts or Series of a table's cells, and not the model's inputs by name."""
    row = next((row for row in rows if row is not None), None)
    if not isinstance(row, Mapping):
        return hasattr(row, "iloc")
    are_inputs = by_port_name(ports, row).keys() == {port.name for port in ports}
    return not are_inputs or any(port.schema for port in ports)


def is_image(row: Any) -> bool:
    """A PIL image or an encoded file. Nobody has the former unless Pillow is loaded."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(row, bytes | bytearray | memoryview) or (
        pillow is not None and isinstance(row, pillow.Image)
    )


def is_frame(row: Any) -> bool:
    """Decoded pixels: uint8 [height, width], or with grey, RGB or RGBA channels last."""
    if not isinstance(row, np.ndarray) or row.dtype != np.uint8:
        return False
    return row.ndim == 2 or (row.ndim == 3 and row.shape[2] in (1, 3, 4))


def is_text(row: Any) -> bool:
    """A text, or a pair of them."""
    is_pair = isinstance(row, tuple | list) and len(row) == 2
    return all(isinstance(text, str) for text in row) if is_pair else isinstance(row, str)


def has_text(column: Any) -> bool:
    """Whether a dict's value is a list of texts, of which some may be missing."""
    if getattr(getattr(column, "dtype", None), "kind", "O") in "biuf":
        return False
    is_list = isinstance(column, Collection) and getattr(column, "ndim", 1) == 1
    return is_list and not isinstance(column, str) and any(isinstance(x, str) for x in column)


def is_whole(inputs: Any) -> bool:
    """Whether all the rows are at hand, unlike those of an iterator."""
    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        return len(inputs) > 0
    is_named = isinstance(inputs, str | os.PathLike | Mapping)
    is_iterable = isinstance(inputs, Iterable) and not isinstance(inputs, _NO_ROWS)
    return is_named or hasattr(inputs, "__array__") or not is_iterable


def as_rows(inputs: Any, takes_photos: bool) -> Sequence[Any] | Array:
    """One path, image or colour frame stands for a list of one."""
    is_colour = takes_photos and is_frame(inputs) and inputs.shape[2:] in ((3,), (4,))
    if isinstance(inputs, str | os.PathLike) or is_image(inputs) or is_colour:
        return [inputs]
    if isinstance(inputs, np.ndarray) and np.ma.is_masked(inputs):  # It is slow to import.
        raise InputError("The array has masked values. Fill them, or give a DataFrame.")
    if hasattr(inputs, "__array__") and (array := np.asarray(inputs)).ndim:
        return array if array.dtype.kind in "biuf" else array.tolist()
    if not isinstance(inputs, Iterable) or isinstance(inputs, _NO_ROWS):
        raise unsuitable(inputs)
    return list(inputs)


def as_texts(rows: Sequence[Any] | Array) -> Mapping[str, Any]:
    """One column of texts, or two for pairs."""
    if any(isinstance(row, str) for row in rows):
        return {"text": rows}
    first, second = zip(*(row if is_text(row) else (None, None) for row in rows), strict=True)
    return {"first": first, "second": second}


def as_columns(rows: Sequence[Any] | Array, ports: Sequence[Port]) -> Mapping[str, Any]:
    """Rows are dicts by the inputs' names, or for a model with one input, its values."""
    if all(isinstance(row, Mapping) for row in rows):
        return {name: [row.get(name) for row in rows] for name in rows[0]}
    if not isinstance(rows[0], np.ndarray | np.generic | Number | list | tuple):
        raise unsuitable(rows[0])
    if len(ports) != 1:
        raise InputError(f"Give a dict of arrays, with the keys {[port.name for port in ports]}.")
    return {ports[0].name: rows}


def first_rows(rows: Iterable[Any], limit: int | None) -> Iterator[Any]:
    """A table among them counts for as many as it has."""
    for row in rows:
        yield (row := row[:limit] if is_table(row) else row)
        if limit is not None and not (limit := limit - row_count(row)):
            return


def row_count(row: Any) -> int:
    return len(row) if is_table(row) else 1


def unsuitable(inputs: Any) -> InputError:
    return InputError(f"The inputs may be {_TAKEN}, but not {type(inputs).__name__}.")


def detached(row: Any) -> Any:
    """A copy of what a source may fill again, as a camera does with its frame."""
    if isinstance(row, Mapping):
        return {name: detached(value) for name, value in row.items()}
    if isinstance(row, bytearray | memoryview):
        return bytes(row)
    return row.copy() if isinstance(row, np.ndarray) or hasattr(row, "getbands") else row


def row_bytes(row: Any) -> int:
    """Roughly."""
    if is_table(row):
        return int(8 * row.shape[0] * row.shape[1])
    if isinstance(row, Mapping):
        return sum(map(row_bytes, row.values()))
    if hasattr(row, "getbands"):
        return int(row.width * row.height * len(row.getbands()))
    return row.nbytes if isinstance(row, np.ndarray) else sys.getsizeof(row)
