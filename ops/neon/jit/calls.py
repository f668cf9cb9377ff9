"""Lays out a kernel's arguments in memory, ready for a call."""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from edgepool.ops.neon.jit.memory import Code, HostPointer, field_types
from edgepool.ops.runtime.host import address_of

Record = tuple[Any, ...]
R = TypeVar("R", bound=Record)


class Words:
    """Records one after another, in eight bytes a field. A list is a pointer to more of them."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._held = records
        self._bound: list[tuple[int, int, int]] = []
        self._lists: list[Words] = []
        words: list[int] = []
        for record in records:
            self._append(words, record)
        self._words = np.array(words, np.int64)
        self.address = address_of(self._words)

    def attach(self, addresses: Sequence[int]) -> None:
        """Fills in the pointers into bound buffers."""
        for place, index, offset in self._bound:
            self._words[place] = addresses[index] + offset
        for words in self._lists:
            words.attach(addresses)

    def _append(self, words: list[int], record: Record) -> None:
        for kind, value in zip(field_types(type(record)), record, strict=True):
            if kind is int:
                words.append(value)
            elif kind is float:
                words += struct.unpack("q", struct.pack("d", value))
            elif isinstance(value, tuple):
                self._append(words, value)
            else:
                words.append(self._address(len(words), value))

    def _address(self, place: int, value: HostPointer | Code | list[Record]) -> int:
        if isinstance(value, Code | RecordList):
            return value.address
        if isinstance(value, list):
            self._lists.append(Words(value))
            return self._lists[-1].address
        if isinstance(value.base, int):
            self._bound.append((place, value.base, value.offset))
        return value.offset + (address_of(value.base) if isinstance(value.base, np.ndarray) else 0)


class RecordList(list[R]):
    """Records that point into no bound buffer, laid out once for all the calls that share them."""

    def __init__(self, records: Sequence[R]) -> None:
        super().__init__(records)
        self._words = Words(records)
        self.address = self._words.address


class Call:
    """A kernel and its arguments. Threads take the `parts` in any order, each with its scratch."""

    def __init__(self, code: Code, arguments: Record, parts: int, scratch_bytes: int = 0) -> None:
        self.code = code
        self.arguments = Words([arguments])
        self.parts = parts
        self.scratch_bytes = scratch_bytes
