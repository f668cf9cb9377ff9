"""Reads a TFLite file's metadata (schema M001), and the files that are zipped on to its end.

It reads the few fields by their places, since importing the `tflite` package slows every start.
"""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

_LABEL_FILES = (2, 3)
"""The types TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS."""

_NORMALISATION, _IMAGE, _AUDIO = 1, 2, 4
_MOST_PACKED_BYTES = 2**24


class _Table:
    """A flatbuffer table, whose fields go by their places in the schema. It may be absent."""

    def __init__(self, content: Any, pointer: int | None) -> None:
        start = None if pointer is None else Table(content, 0).Indirect(pointer)
        self._content, self._table = content, start and Table(content, start)

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field) if self._table else 0

    def _at(self, field: int) -> Any:
        offset = self._offset(field)
        return self._table.Pos + offset if self._table and offset else None

    def number(self, field: int, kind: Any = number_types.Uint32Flags) -> int:
        return self._table.Get(kind, at) if self._table and (at := self._at(field)) else 0

    def content(self, field: int) -> bytes:
        return self._table.String(at) if self._table and (at := self._at(field)) else b""

    def table(self, field: int) -> _Table:
        return _Table(self._content, self._at(field))

    def union(self, wanted: int) -> _Table:
        """The union that is the first field, if it holds the wanted type."""
        is_wanted = self.number(0, number_types.Uint8Flags) == wanted
        return _Table(self._content, self._at(1) if is_wanted else None)

    def numbers(self, field: int, kind: Any = number_types.Float32Flags) -> tuple[Any, ...]:
        if not (self._table and (offset := self._offset(field))):
            return ()
        return tuple(self._table.GetVectorAsNumpy(kind, offset).tolist())

    def entry(self, field: int, place: int) -> _Table:
        """One of a list of tables."""
        return next(itertools.islice(self.tables(field), place, None), _Table(b"", None))

    def tables(self, field: int) -> Iterator[_Table]:
        if self._table and (offset := self._offset(field)):
            for place in range(self._table.VectorLen(offset)):
                yield _Table(self._content, self._table.Vector(offset) + 4 * place)


class TfliteMetadata(NamedTuple):
    """All but the files are about the first input. `label_files` go by the name of an output."""

    files: dict[str, bytes]
    label_files: dict[str, str]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: tuple[int, int] = (0, 0)
    sample_rate: int = 0


def read_metadata(path: Path, content: Any) -> TfliteMetadata:
    model = _Table(content, 0)
    found = [x.number(1) for x in model.tables(6) if x.content(0) == b"TFLITE_METADATA"]
    if not found or not (metadata := model.entry(4, found[0]).content(0)):
        return TfliteMetadata(_packed_files(path), {})
    graph, main = model.entry(2, 0), _Table(metadata, 0).entry(3, 0)
    label_files: dict[str, str] = {}
    outputs = graph.numbers(2, number_types.Int32Flags)
    for tensor, output in zip(outputs, main.tables(3), strict=False):
        for file in output.tables(6):  # Any after the first are in other languages.
            if file.number(2, number_types.Uint8Flags) in _LABEL_FILES:
                name = graph.entry(0, tensor).content(3).decode(errors="replace")
                label_files.setdefault(name, file.content(0).decode())
    given = main.entry(2, 0)
    units = (unit.union(_NORMALISATION) for unit in given.tables(4))
    scaling = next((unit for unit in units if unit.numbers(1)), _Table(b"", None))
    size = given.table(3).union(_IMAGE).table(1)
    return TfliteMetadata(
        _packed_files(path),
        label_files,
        scaling.numbers(0),
        scaling.numbers(1),
        (size.number(1), size.number(0)),
        given.table(3).union(_AUDIO).number(0),
    )


def _packed_files(path: Path) -> dict[str, bytes]:
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        small = (x for x in archive.infolist() if x.file_size <= _MOST_PACKED_BYTES)
        return {member.filename: archive.read(member) for member in small}
