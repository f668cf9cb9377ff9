"""Inputs that all rows share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgepool.inputs.array_files import whole_array
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.row_axis import check_shape, converted


def with_constants(graph: FrozenGraph, given: Mapping[str, Any]) -> FrozenGraph:
    ports = {port.name: port for port in graph.inputs}
    if unknown := [name for name in given if name not in ports]:
        raise InputError(f"--constant names {unknown[0]!r}, but the inputs are {list(ports)}.")
    if len(given) == len(ports):
        raise InputError("The model has no input left for the rows to fill.")
    return graph.with_constants({name: _constant(ports[name], x) for name, x in given.items()})


def _constant(port: Port, given: Any) -> Array:
    """One number fills the input, with 1 for each of its open sizes."""
    array = _array(port.name, given)
    if np.dtype(port.dtype).kind == "f" and array.dtype.kind in "iu":
        array = array.astype(port.dtype or np.float32)
    if port.dtype == "bool" and np.isin(array, (0, 1)).all():
        array = array.astype(bool)
    if port.dims and array.ndim == 0:
        array = np.full([n if isinstance(n, int) else 1 for n in port.dims], array)
    if port.dims and array.ndim == len(port.dims) - 1:
        array = array[np.newaxis]
    check_shape(port, array.shape)
    return np.asarray(converted(port, array), order="C")


def _array(name: str, given: Any) -> Array:
    if isinstance(given, Path) or (isinstance(given, str) and given.lower().endswith(".npy")):
        return whole_array(Path(given))
    try:
        return np.array(json.loads(given.lower()) if isinstance(given, str) else given)
    except ValueError:
        raise InputError(
            f"The constant {name!r} is a number, a JSON list such as [1, 2], or a .npy file, "
            f"not {given!r:.60}."
        ) from None
