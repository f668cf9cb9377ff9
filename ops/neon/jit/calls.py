"""Lays out a kernel's arguments in memory, ready for a call."""

import array
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.memory import Code, HostPointer, field_types, listed

Record = tuple[Any, ...]
R = TypeVar("R", bound=Record)


class Sizes(NamedTuple):
    """All of a call that depends on how many rows it has. A field may be named `outer.inner`."""

    fields: Mapping[str, int]
    parts: int
    scratch_bytes: int


class Call(NamedTuple):
    """A kernel and its arguments. Threads take the `parts` in any order, each with its scratch."""

    code: Code
    arguments: Record
    parts: int
    scratch_bytes: int = 0
    for_rows: Callable[[int], Sizes] | None = None
    """If set, the call serves an output with any number of rows, once it has these sizes."""


class Words:
    """Records one after another, in eight bytes a field. A list is a pointer to more of them."""

    __slots__ = ("_bound", "_held", "_inner", "_words", "address", "arrays")

    def __init__(self, records: Sequence[Record]) -> None:
        self.arrays: list[tuple[int, Any]] = []
        """The place of each pointer into an array, and that array."""

        self._held: list[object] = []
        self._words = words = array.array("q")
        self._bound: list[tuple[int, int, int]] = []
        lists: list[tuple[int, Sequence[Record]]] = []
        for record in records:
            self._append(record, lists)
        for place, inner in lists:  # It grows as it is read.
            words[place] = len(words)
            for record in inner:
                self._append(record, lists)
        self.address: int = words.buffer_info()[0]
        self._inner = tuple([place for place, _ in lists])
        for place in self._inner:
            words[place] = self.address + 8 * words[place]

    def moved(self, shifts: Mapping[int, int]) -> "Words":
        """A copy in which pointers into arrays are shifted, by the id of each array."""
        other = Words.__new__(Words)
        other.arrays, other._held = self.arrays, self._held
        other._bound, other._inner = self._bound, self._inner
        other._words = words = self._words[:]
        other.address = words.buffer_info()[0]
        for place in self._inner:
            words[place] += other.address - self.address
        for place, base in self.arrays if shifts else ():
            words[place] += shifts.get(id(base), 0)
        return other

    def changed(self, record: type, fields: Mapping[str, int]) -> "Words":
        """A copy with new values in some integer fields of the first record, of the given type."""
        other, places = self.moved({}), _layout(record).places
        for name, value in fields.items():
            other._words[places[name]] = value
        return other

    def attach(self, addresses: Sequence[int]) -> None:
        """Fills in the pointers into bound buffers."""
        for place, index, offset in self._bound:
            self._words[place] = addresses[index] + offset

    def _append(self, record: Record, lists: list[tuple[int, Sequence[Record]]]) -> None:
        layout, values, start = _layout(type(record)), list(record), len(self._words)
        for at in layout.records:
            values[at : at + 1] = values[at]
        for at in layout.pointers:
            base, values[at] = values[at].base, values[at].offset
            if isinstance(base, int):
                self._bound.append((start + at, base, values[at]))
            elif base is not None:
                values[at] += address_of(base)
                self.arrays.append((start + at, base))
        for at in layout.others:
            if type(values[at]) is list:
                lists.append((start + at, values[at]))
                values[at] = 0
            else:
                self._held.append(values[at])
                values[at] = values[at].address
        self._words.frombytes(layout.form.pack(*values))


class _Layout(NamedTuple):
    """The places of a record's inner records, its pointers, and its kernels and lists."""

    places: dict[str, int]
    records: list[int]
    pointers: list[int]
    others: list[int]
    form: struct.Struct


@functools.cache
def _layout(record: type) -> _Layout:
    kinds, records, pointers, others = list(field_types(record)), [], [], []
    names = list(record._fields)  # type: ignore[attr-defined]
    for at, _ in enumerate(kinds):  # It grows as it is read.
        while not listed(kinds[at]) and issubclass(kinds[at], tuple):
            records.append(at)
            names[at : at + 1] = [f"{names[at]}.{inner}" for inner in kinds[at]._fields]
            kinds[at : at + 1] = field_types(kinds[at])
        if listed(kinds[at]) or kinds[at] is Code:
            others.append(at)
        elif issubclass(kinds[at], HostPointer):
            pointers.append(at)
    form = "".join("d" if kind is float else "q" for kind in kinds)
    places = {name: at for at, name in enumerate(names)}
    return _Layout(places, records, pointers, others, struct.Struct(form))


class RecordList(list[R]):
    """Records that point into no buffer or constant, laid out once for all that share them."""

    _words: Words | None = None

    @property
    def address(self) -> int:
        # Two threads may both get here, and only one layout must ever be used.
        words: Words = self._words or vars(self).setdefault("_words", Words(tuple(self)))
        return words.address
