"""Files with a row on each line: plain text, and JSON Lines."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from edgepool.inputs.tables.table import Cells, Table, chunk_rows, has_all
from edgepool.inputs.text_files import MAX_LINE_CHARACTERS, open_text
from edgepool.ops.errors import InputError

_SAMPLED_LINES = 200
_CHUNK_CHARACTERS = 2**25
_PIECE_CHARACTERS = 2**20
_PASSED_CHARACTERS = 2**28
_FIRST_TEXT = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"([^"]{0,200})"')
_MAX_LISTS = 2**21
"""Two characters of JSON can become a list or an object of 70 bytes."""


class _Line(NamedTuple):
    """A line's text or JSON object, its size in characters, and what is wrong with it."""

    value: Any
    size: int = 0
    fault: str | None = None


class TextLines(Table):
    def __init__(self, path: Path) -> None:
        super().__init__(path, ["line"])

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        for texts, faults in _chunks(self._rows(), chunk_rows(1)):
            yield Cells([texts], faults)

    def _rows(self) -> Iterator[_Line]:
        """A blank line is a row, so that ids are line numbers, unless only blanks follow."""
        blanks = 0
        with open_text(self.path, _line_end(self.path)) as file:
            for line in _lines(self.path, file):
                if line.fault or line.value.strip():
                    yield from itertools.repeat(_Line(""), blanks)
                    yield line
                    blanks = 0
                else:
                    blanks += 1


class JsonLines(Table):
    """Its columns are the keys of its first lines, and of later ones until all `wanted` are met."""

    is_ordered = False

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        lines, fault = _objects(path), None
        keys: dict[str, None] = {}
        for line in itertools.islice(lines, _SAMPLED_LINES):
            keys |= dict.fromkeys(line.value)
            fault = fault or line.fault
        if not keys:
            cause = f"{fault} Write one JSON object on each line." if fault else "It is empty."
            raise InputError(f"{path} has no rows. {cause}")
        self._chunk_rows = chunk_rows(len(keys)) // 8 + 1
        parts = {part.strip().casefold() for name in wanted for part in (name, *name.split(","))}
        for line in () if has_all(keys, wanted) else lines:
            new = [x for x in line.value if x not in keys and x.strip().casefold() in parts]
            keys |= dict.fromkeys(new)
            if new and has_all(keys, wanted):
                break
        super().__init__(path, list(keys))

    def read(self, places: Sequence[int], reals: Collection[int] = ()) -> Iterator[Cells]:
        return self._cells(_objects(self.path), places)

    def stored(self, places: Sequence[int]) -> Iterator[Sequence[Any]]:
        return (x.columns for x in self._cells(_objects(self.path, makes_arrays=False), places))

    def _cells(self, lines: Iterable[_Line], places: Sequence[int]) -> Iterator[Cells]:
        for rows, faults in _chunks(lines, self._chunk_rows):
            yield Cells([[row.get(self.names[place]) for row in rows] for place in places], faults)

    def labels(self) -> Iterator[str | None]:
        """By a pattern, since parsing every line again would be slow."""
        with open_text(self.path) as file:
            for text, _, fault in _lines(self.path, file):
                if fault or text.strip():
                    yield match[1] if (match := _FIRST_TEXT.match(text)) else None


def _line_end(path: Path) -> str:
    """In a file that has line feeds, a carriage return on its own is only text."""
    with open_text(path, "\n") as file:
        first = file.readline(_PIECE_CHARACTERS)
    return "\r" if "\r" in first and not first.endswith("\n") else "\n"


def _lines(path: Path, file: TextIO) -> Iterator[_Line]:
    """A line past the limit is passed over in pieces, unless even that would take long."""
    while line := file.readline(MAX_LINE_CHARACTERS + 2):
        size = len(text := line.removesuffix("\n").removesuffix("\r"))
        if size <= MAX_LINE_CHARACTERS:
            yield _Line(text, size)
            continue
        while not line.endswith(("\n", "\r")) and (line := file.readline(_PIECE_CHARACTERS)):
            size += len(line.removesuffix("\n").removesuffix("\r"))
            if size > _PASSED_CHARACTERS:
                raise InputError(
                    f"{path} has a line of more than {_PASSED_CHARACTERS:,} characters, and the "
                    f"limit is {MAX_LINE_CHARACTERS:,}. Put one row on each line."
                )
        yield _Line("", 0, f"The text has {size} characters. The limit is {MAX_LINE_CHARACTERS}.")


def _objects(path: Path, makes_arrays: bool = True) -> Iterator[_Line]:
    """It `makes_arrays` of a long line's lists of numbers, which so take a fifth of the memory."""
    with open_text(path) as file:
        for number, (text, size, fault) in enumerate(_lines(path, file), 1):
            if fault:
                yield _Line({}, 0, f"Line {number} is too long. {fault}")
            elif size > _MAX_LISTS and text.count("[") + text.count("{") > _MAX_LISTS:
                yield _Line({}, 0, f"Line {number} has more than {_MAX_LISTS:,} brackets.")
            elif text and not text.isspace():
                try:
                    value = json.loads(text + "\n")
                except (ValueError, RecursionError) as error:
                    value, fault = {}, f"Line {number} is not JSON: {getattr(error, 'msg', error)}."
                if not isinstance(value, dict):
                    value, fault = {}, f"Line {number} is not a JSON object."
                if makes_arrays and size > _PIECE_CHARACTERS:
                    value = {key: _as_array(cell) for key, cell in value.items()}
                yield _Line(value, size, fault)


def _as_array(cell: Any) -> Any:
    """The cell itself, unless it is an even list of numbers that an array holds exactly."""
    with contextlib.suppress(ValueError):
        if type(cell) is list and set(map(type, np.array(cell, object).ravel())) <= {int, float}:
            array = np.array(cell)
            return cell if array.dtype.kind == "f" and (abs(array) >= 2**53).any() else array
    return cell


def _chunks(lines: Iterable[_Line], rows: int) -> Iterator[tuple[list[Any], dict[int, str]]]:
    values: list[Any] = []
    faults, held = {}, 0
    for value, size, fault in lines:
        if fault:
            faults[len(values)] = fault
        values.append(value)
        if len(values) == rows or (held := held + size) > _CHUNK_CHARACTERS:
            yield values, faults
            values, faults, held = [], {}, 0
    if values:
        yield values, faults
