"""Parses the usual block of CSV at once: no row of it is blank, and all are equally wide."""

import struct
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import orjson

from edgepool.inputs.tables.table import Cells
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.schema import MISSING_MARKS

_MAX_ARROW_COLUMNS = 4096
"""pyarrow takes some kilobytes for each column of each block."""

_LEAST_ARROW_CHARACTERS = 2**17
"""Less text than this is read row by row sooner than pyarrow is imported."""

_END_OF_LINE = -7e300
"""A number that no table holds."""


def even_block(
    text: str,
    delimiter: str,
    width: int,
    places: Sequence[int],
    reals: Collection[int],
    optional: Collection[int],
) -> Cells | None:
    """None for any other block. Columns in `reals` come as floats, if all of their cells are.

    In those that are `optional`, a missing value comes as NaN.
    """
    is_plain = delimiter == "," and len(reals) == len(set(places))
    if is_plain and (cells := _only_numbers(text, width, places)):
        return cells
    is_short = len(text) < _LEAST_ARROW_CHARACTERS and not reals
    if is_short or width > _MAX_ARROW_COLUMNS:
        return None
    cells = _by_arrow(text, delimiter, width, places, reals, optional) if reals else None
    return cells or _by_arrow(text, delimiter, width, places, ())


def _only_numbers(text: str, width: int, places: Sequence[int]) -> Cells | None:
    """Numbers between commas are nearly a JSON array, which orjson reads faster than pyarrow."""
    ending = f",{_END_OF_LINE},"
    joined = (text := text.removesuffix("\n")).replace("\n", ending)
    shape = (len(joined) - len(text)) // (len(ending) - 1) + 1, width + 1
    try:
        values = orjson.loads(f"[{joined},{_END_OF_LINE}]")
        rows = np.frombuffer(struct.pack(f"{shape[0] * shape[1]}d", *values)).reshape(shape)
    except (ValueError, struct.error):
        return None
    is_even = (rows[:, -1] == _END_OF_LINE).all()
    return Cells([rows[:, place] for place in places], {}) if is_even else None


def _by_arrow(
    text: str,
    delimiter: str,
    width: int,
    places: Sequence[int],
    reals: Collection[int],
    optional: Collection[int] = (),
) -> Cells | None:
    import pyarrow as pa
    from pyarrow import csv

    types = {str(place): pa.float64() if place in reals else pa.string() for place in places}
    names = list(map(str, range(width)))
    try:
        data = text.encode()
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=MISSING_MARKS if optional else [],
            ),
        )
    except ValueError:
        return None
    columns: dict[int, Any] = {
        place: _floats(column.chunk(0)) if place in reals else column.to_pylist()
        for place, column in zip(map(int, types), table.columns, strict=True)
    }
    known = {place: np.isfinite(columns[place]) for place in reals}
    for place, is_known in known.items():
        if not is_known.all() and (place not in optional or np.isinf(columns[place]).any()):
            return None
    # A number in each row, or a column with no empty cell, shows that no row is blank.
    texts = (column for place, column in columns.items() if place not in reals)
    is_sound = np.any([*known.values()], axis=0).all() or any(all(map(str.strip, x)) for x in texts)
    return Cells([columns[place] for place in places], {}) if is_sound else None


def _floats(column: Any) -> Array:
    """With NaN for null. pyarrow's own `to_numpy` would load pandas, which is slow."""
    validity, data = column.buffers()
    values = np.frombuffer(data, np.float64, len(column))
    if not column.null_count:
        return values
    is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")
    return np.where(is_valid[: len(values)], values, np.nan)
