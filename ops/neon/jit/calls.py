"""Lays out a kernel's arguments in memory, ready for a call."""

import array
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.memory import Code, HostPointer, field_types, listed

Record = tuple[Any, ...]
R = TypeVar("R", bound=Record)


class Call(NamedTuple):
    """A kernel and its arguments. Threads take the `parts` in any order, each with its scratch."""

    code: Code
    arguments: Record
    parts: int
    scratch_bytes: int = 0


class Words:
    """Records one after another, in eight bytes a field. A list is a pointer to more of them."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._held = records
        self._words = words = array.array("q")
        self._bound: list[tuple[int, int, int]] = []
        self._lists: list[tuple[int, Sequence[Record]]] = []
        for record in records:
            self._append(record)
        for place, inner in self._lists:  # It grows as it is read.
            words[place] = len(words)
            for record in inner:
                self._append(record)
        self.address: int = words.buffer_info()[0]
        for place, _ in self._lists:
            words[place] = self.address + 8 * words[place]

    def attach(self, addresses: Sequence[int]) -> None:
        """Fills in the pointers into bound buffers."""
        for place, index, offset in self._bound:
            self._words[place] = addresses[index] + offset

    def _append(self, record: Record) -> None:
        layout, values, start = _layout(type(record)), list(record), len(self._words)
        for at in layout.records:
            values[at : at + 1] = values[at]
        for at in layout.pointers:
            base, values[at] = values[at].base, values[at].offset
            if isinstance(base, int):
                self._bound.append((start + at, base, values[at]))
            elif base is not None:
                values[at] += address_of(base)
        for at in layout.others:
            if type(values[at]) is list:
                self._lists.append((start + at, values[at]))
                values[at] = 0
            else:
                values[at] = values[at].address
        self._words.frombytes(layout.form.pack(*values))


class _Layout(NamedTuple):
    """The places of a record's inner records, its pointers, and its kernels and lists."""

    records: list[int]
    pointers: list[int]
    others: list[int]
    form: struct.Struct


@functools.cache
def _layout(record: type) -> _Layout:
    kinds, records, pointers, others = list(field_types(record)), [], [], []
    for at, _ in enumerate(kinds):  # It grows as it is read.
        while not listed(kinds[at]) and issubclass(kinds[at], tuple):
            records.append(at)
            kinds[at : at + 1] = field_types(kinds[at])
        if listed(kinds[at]) or kinds[at] is Code:
            others.append(at)
        elif issubclass(kinds[at], HostPointer):
            pointers.append(at)
    form = "".join("d" if kind is float else "q" for kind in kinds)
    return _Layout(records, pointers, others, struct.Struct(form))


class RecordList(list[R]):
    """Records that point into no bound buffer, laid out once for all the calls that share them."""

    _words: Words | None = None

    @property
    def address(self) -> int:
        # Two threads may both get here, and only one layout must ever be used.
        words: Words = self._words or vars(self).setdefault("_words", Words(tuple(self)))
        return words.address
