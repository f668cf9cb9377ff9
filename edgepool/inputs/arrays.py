"""Rows along the first axis of arrays, in memory or in files."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from edgepool.inputs.array_files import StoredArray, stored_arrays
from edgepool.inputs.source import CHUNK_BYTES, Source, check_row_bytes
from edgepool.inputs.text_files import printable
from edgepool.ops.compiler.tensor import Array, TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.aliases import by_port_name
from edgepool.ops.graph.frozen import Port
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.row_axis import check_names, checked_type, encoded, narrowed

Rows: TypeAlias = Array | StoredArray
_IDS = "\0ids"
"""The key of a part's ids, which no input can have."""


class ArraySource(Source):
    """Each of `parts` has an array for every input, and their rows follow one another."""

    def __init__(self, parts: Mapping[str, Mapping[str, Rows]], limit: int | None) -> None:
        self._parts: list[tuple[Mapping[str, Rows], int]] = []
        self.infos = _row_infos(next(iter(parts.values())))
        self.count = 0
        for where, arrays in parts.items():
            count = _row_count(where, arrays)
            if _row_infos(arrays) != self.infos:
                raise InputError(f"The rows of {where} differ from the first in shape or type.")
            count = min(count, limit - self.count) if limit else count
            self._parts.append((arrays, count))
            self.count += count
        self.row_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.infos.values())
        check_row_bytes(self.row_bytes, next(iter(parts)))
        self._ports: Sequence[Port] = ()

    def convert_for(self, ports: Sequence[Port]) -> None:
        """Checks the rows' types, and has them sent in the types that the model takes."""
        for port in ports:
            checked_type(port, self.infos[port.name].dtype)
        self._ports = ports

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._digest(lambda x, count: np.fromiter(x.checksums(count), "<u4").tobytes())

    def numbers_in_format_1(self, fingerprint: str) -> Array | None:
        """That format knew a file by its size and times, which do not tell all shards apart."""
        if fingerprint != self._digest(lambda x, _: x.version + repr(x.member).encode()):
            return None
        arrays = (x for part, _ in self._parts for x in part.values())
        files = {x.path: x for x in arrays if isinstance(x, StoredArray)}
        return None if any(x.has_twin(files) for x in files.values()) else np.arange(self.count)

    def _digest(self, of_stored: Callable[[StoredArray, int], bytes]) -> str:
        digest = hashlib.sha256()
        for arrays, count in self._parts:
            for name, x in arrays.items():
                digest.update(repr((name, count, x.shape, x.dtype.str)).encode())
                if isinstance(x, StoredArray):
                    digest.update(of_stored(x, count))
                else:
                    for rows in self._slices(x, count):
                        digest.update(rows.tobytes())
        return digest.hexdigest()

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        start = 0
        for arrays, count in self._parts:
            streams = [self._slices(arrays[port.name], count) for port in self._ports]
            for slices in zip(*streams, strict=True):
                rows = np.arange(start, start := start + len(slices[0]))
                yield typed_batch(rows, dict(zip(self._ports, slices, strict=True)), {})

    def ids(self) -> Iterator[str | int] | None:
        if _IDS not in self._parts[0][0]:
            return None
        slices = (x for arrays, count in self._parts for x in self._slices(arrays[_IDS], count))
        return itertools.chain.from_iterable(
            (x if x.dtype.kind in "iu" else x.astype(str)).tolist() for x in slices
        )

    def _slices(self, array: Rows, stop: int) -> Iterator[Array]:
        step = min(max(CHUNK_BYTES // max(self.row_bytes, 1), 1), 2**16)
        if isinstance(array, StoredArray):
            return array.slices(step, stop)
        return (array[start : min(start + step, stop)] for start in range(0, stop, step))


def typed_batch(
    rows: Array,
    arrays: Mapping[Port, Array],
    faults: Mapping[int, str],
    names: Mapping[Port, Sequence[str]] | None = None,
) -> Batch:
    """In the ports' types. Rows fail by `faults`, or for a value that the model does not take.

    `names` has the table's column for each value of a row.
    """
    columns, reasons = {}, {}
    for port, array in arrays.items():
        columns[port.name], unfit = narrowed(port, array)
        for position in unfit:
            reasons[position] = f"A value for {port.name!r} does not fit in {port.dtype}."
        for position, column, why in port.schema.faults(array) if port.schema else ():
            name = repr(names[port][column]) if names else f"{column} of {port.name!r}"
            reasons.setdefault(position, printable(f"The column {name} {why}."))
    return Batch(rows, columns).failing({**reasons, **faults})


def arrays_in_memory(
    given: Mapping[str, Any], ports: Sequence[Port], limit: int | None
) -> ArraySource:
    check_names(ports, given := by_port_name(ports, given))
    try:
        arrays = {port.name: encoded(port, np.asarray(given[port.name])) for port in ports}
    except ValueError as error:
        raise InputError(f"An input is not an array of one shape: {error}") from None
    return ArraySource({"the input": arrays}, limit)


def arrays_in_files(
    paths: Sequence[Path], ports: Sequence[Port], id_key: str | None, limit: int | None
) -> ArraySource:
    return ArraySource({str(path): _by_input(path, ports, id_key) for path in paths}, limit)


def _by_input(path: Path, ports: Sequence[Port], id_key: str | None) -> dict[str, Rows]:
    if texts := [port.name for port in ports if port.is_text]:
        raise InputError(f"The input {texts[0]!r} is text. Give a CSV or Parquet file, not {path}.")
    stored, names = stored_arrays(path), [port.name for port in ports]
    chosen: dict[str, Rows] = {}
    if id_key is not None:
        ids = stored.pop(id_key, None)
        if ids is None or len(ids.shape) != 1 or ids.dtype.hasobject:
            raise InputError(f"{path} has no list of numbers or strings called {id_key!r}.")
        chosen[_IDS] = ids
    stored = by_port_name(ports, stored)
    if len(stored) == len(names) == 1:
        return chosen | dict(zip(names, stored.values(), strict=True))
    if not set(names) <= set(stored):
        held = "one array" if "" in stored else f"the keys {list(stored)}"
        raise InputError(
            f"The model's inputs are {names}, but {path} has {held}. Save a .npz with the inputs' "
            "names as its keys, and give any input that all rows share with --constant NAME=VALUE."
        )
    return chosen | {name: stored[name] for name in names}


def _row_count(where: str, arrays: Mapping[str, Rows]) -> int:
    counts = {name.strip("\0"): x.shape[0] if x.shape else None for name, x in arrays.items()}
    count = next(iter(counts.values()))
    if count is None or len(set(counts.values())) > 1:
        raise InputError(
            f"Every array of {where} needs the same number of rows on its first axis, but they "
            f"have {counts}. Give an input that all rows share with --constant NAME=VALUE."
        )
    return count


def _row_infos(arrays: Mapping[str, Rows]) -> dict[str, TensorInfo]:
    return {
        name: TensorInfo(x.dtype.newbyteorder("="), x.shape[1:])
        for name, x in arrays.items()
        if name != _IDS
    }
