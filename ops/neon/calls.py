"""A kernel with its arguments laid out in memory."""

import functools
import typing
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

import numpy as np

from edgepool.ops.host import address_of
from edgepool.ops.neon.memory import Code, Pointer

Record = tuple[Any, ...]


@functools.cache
def field_types(record: type) -> tuple[Any, ...]:
    """Each is int, float, `Code`, a pointer, a record, or a list of records."""
    return tuple(typing.get_type_hints(record).values())


def listed(field: Any) -> Any:
    """The record type of a list, else None."""
    return get_args(field)[0] if get_origin(field) is list else None


class Words:
    """Records one after another, in eight bytes a field. A list is a pointer to more of them."""

    def __init__(self, records: Sequence[Record]) -> None:
        values = [value for record in records for value in _leaves(record)]
        self._words = np.zeros(len(values), np.int64)
        self._held = values
        self._bound: list[tuple[int, int, int]] = []
        self._lists: list[Words] = []
        for place, (kind, value) in enumerate(values):
            if kind is float:
                self._words.view(np.float64)[place] = value
            else:
                self._words[place] = self._integer(place, value)
        self.address = address_of(self._words)

    def attach(self, addresses: Sequence[int]) -> None:
        """Fills in the pointers into bound buffers."""
        for place, index, offset in self._bound:
            self._words[place] = addresses[index] + offset
        for words in self._lists:
            words.attach(addresses)

    def _integer(self, place: int, value: Any) -> int:
        if isinstance(value, list):
            self._lists.append(Words(value))
            return self._lists[-1].address
        if isinstance(value, Code):
            return value.address
        if not isinstance(value, Pointer):
            return int(value)
        if isinstance(value.base, int):
            self._bound.append((place, value.base, value.offset))
        return value.offset + (address_of(value.base) if isinstance(value.base, np.ndarray) else 0)


def _leaves(record: Record) -> Iterator[tuple[Any, Any]]:
    for kind, value in zip(field_types(type(record)), record, strict=True):  # type: ignore[arg-type]
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield kind, value


class Call:
    """Threads take the `parts` in any order. Each has `scratch_bytes` of its own."""

    def __init__(self, code: Code, arguments: Record, parts: int, scratch_bytes: int = 0) -> None:
        self.code = code
        self.arguments = Words([arguments])
        self.parts = parts
        self.scratch_bytes = scratch_bytes
