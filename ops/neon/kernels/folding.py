"""Two ways to walk the middle axis of [outer, length, inner], behind one interface.

`Along` serves `inner == 1`, with a vector along the axis. `Across` has a vector over neighbouring
lines and streams row by row. A term is a function of a `Place`, and a statistic is something that
a place can read: one value for each line.
"""

from collections.abc import Callable
from typing import TypeAlias

from numba import types

from edgepool.ops.immutable import immutable
from edgepool.ops.neon.jit.simd import Cell, loop
from edgepool.ops.neon.jit.value import LANES, Scalar, Value, as_type, operate, shuffle, widened
from edgepool.ops.neon.jit.vectors import (
    across_lanes,
    first_lanes,
    lane_numbers,
    load,
    pointer_to,
    prefetch,
    splat,
    store,
    stream,
    sweep,
)

_LEAST_AHEAD = 1024
_UNROLL = 4
_CHUNK = 256
"""Sums restart after this many terms a lane, so that rounding does not grow with the length."""


@immutable
class Place:
    """A vector's place: `offset` in the tensor, `index` on the axis, `column` in the strip."""

    offset: Value
    count: Value | None
    index: Value
    onward: Value
    column: Value | None = None

    def fetch_next(self, tensor: Value) -> "Place":
        """Prefetches this place of a later strip, so that memory is busy during this pass."""
        prefetch(tensor + (self.offset + self.onward))
        return self

    def load(self, tensor: Value) -> Value:
        """Halves are widened, so that all statistics are float32."""
        return widened(load(tensor + self.offset, self.count, LANES))

    def store(self, tensor: Value, vector: Value, past_cache: Value | int = 0) -> Value:
        stream(tensor + self.offset, vector, self.count, past_cache)
        return vector

    def read(self, statistic: Value) -> Value:
        return statistic if self.column is None else load(statistic + self.column)

    def indices(self) -> Value:
        return lane_numbers() + self.index if self.column is None else splat(self.index, "int32")

    def pick(self, by_index: Value) -> Value:
        """Loads this place's values from a parameter with one for each index on the axis."""
        if self.column is None:
            return load(by_index + self.index, self.count)
        return splat(by_index[self.index])


Term: TypeAlias = Callable[[Place], Value]


class Along:
    def __init__(self, length: Scalar) -> None:
        self.length = as_type(length, types.int64)
        self._onward = operate("maximum", length, _LEAST_AHEAD)

    def fold(self, combine: Callable[[Value, Value], Value], neutral: Value, term: Term) -> Value:
        total, whole = Cell(neutral), self.length & -(_UNROLL * LANES)
        for chunk in loop(0, whole, _CHUNK * _UNROLL * LANES):
            a, b, c, d = sums = [Cell(neutral) for _ in range(_UNROLL)]
            end = operate("minimum", chunk + _CHUNK * _UNROLL * LANES, whole)
            for start in loop(chunk, end, _UNROLL * LANES):
                for i, part in enumerate(sums):
                    at = start + i * LANES
                    part.value = combine(part.value, term(Place(at, None, at, self._onward)))
            pairs = combine(a.value, b.value), combine(c.value, d.value)
            total.value = combine(total.value, combine(*pairs))
        for start, count in sweep(self.length - whole):
            value = term(Place(whole + start, count, whole + start, self._onward))
            value = value if count is None else operate("where", first_lanes(count), value, neutral)
            total.value = combine(total.value, value)
        return across_lanes(total.value, combine)

    def derive(self, function: Callable[[Value], Value], statistic: Value) -> Value:
        return function(statistic)

    def each(self, term: Term) -> None:
        for at, count in sweep(self.length):
            term(Place(at, count, at, self._onward))

    def give(self, out: Value, function: Callable[[Value], Value], statistic: Value) -> None:
        vector = function(statistic)
        store(out, shuffle(vector, vector, [0]))


class Across:
    """Walks `width` lines at once. Statistics are rows of the scratch, each `pitch` bytes long."""

    def __init__(
        self, length: Scalar, inner: Scalar, width: Value, scratch: Value, pitch: Scalar
    ) -> None:
        self.length, self.inner, self.width = length, inner, width
        self._free, self._pitch = scratch, pitch

    def fold(self, combine: Callable[[Value, Value], Value], neutral: Value, term: Term) -> Value:
        total, partial = self._row(neutral), self._row(neutral)
        self._update(total, lambda _: neutral)
        for chunk in loop(0, self.length, _CHUNK * _UNROLL):
            end = operate("minimum", chunk + _CHUNK * _UNROLL, self.length)
            whole = end & -_UNROLL
            self._update(partial, lambda _: neutral)
            for start, stop, rows in ((chunk, whole, _UNROLL), (whole, end, 1)):
                for first in loop(start, stop, rows):
                    for at, count in sweep(self.width):
                        value = load(partial + at)
                        for row in range(rows):
                            value = combine(value, term(self._place(first + row, at, count)))
                        store(partial + at, value)
            self._update(total, lambda at: combine(load(total + at), load(partial + at)))
        return total

    def derive(self, function: Callable[[Value], Value], statistic: Value) -> Value:
        self._update(statistic, lambda at: function(load(statistic + at)))
        return statistic

    def each(self, term: Term) -> None:
        for row in loop(0, self.length):
            for at, count in sweep(self.width):
                term(self._place(row, at, count))

    def give(self, out: Value, function: Callable[[Value], Value], statistic: Value) -> None:
        for at, count in sweep(self.width):
            store(out + at, function(load(statistic + at)), count)

    def _place(self, row: Value, column: Value, count: Value | None) -> Place:
        return Place(row * self.inner + column, count, row, self.width, column)

    def _row(self, like: Value) -> Value:
        row, self._free = self._free, self._free + self._pitch
        return pointer_to(row, str(like.element))

    def _update(self, row: Value, value: Callable[[Value], Value]) -> None:
        for at in loop(0, self.width, LANES):
            store(row + at, value(at))


Walk: TypeAlias = Along | Across
