"""A column holds one tensor's values for many rows, whose shapes may differ."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from edgepool.ops.compiler.tensor import Array

Column: TypeAlias = Array | Sequence[Any]
"""One entry a row: an array along its first axis, or a list of arrays, bytes or text."""


def take(column: Column, positions: Sequence[int] | Array) -> Column:
    if isinstance(column, np.ndarray):
        return column[np.asarray(positions, np.intp)]
    return [column[position] for position in positions]


def joined_rows(columns: Sequence[Column]) -> Column:
    """One array if the parts agree in shape, else a list."""
    if len(columns) == 1:
        return columns[0]
    shapes = {c.shape[1:] if isinstance(c, np.ndarray) else None for c in columns}
    if len(shapes) == 1 and None not in shapes:
        return np.concatenate(columns)
    return list(itertools.chain.from_iterable(columns))
