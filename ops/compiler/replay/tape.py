"""Runs ordinary planning code on open sizes, and records its arithmetic and its decisions.

A `Size` stands in for an `int`. Each result that is computed from one becomes an entry on the tape,
and each comparison becomes a guard that it will come out the same. Any other use, such as `range`,
hashing or NumPy, pins the size: a guard that it keeps its value. So code needs no care to be
replayed rightly, though code that pins a size is replayed only at that size.

Each distinct entry is recorded once, however many of a model's blocks compute it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from edgepool.ops.compiler.replay import polynomials
from edgepool.ops.compiler.replay.polynomials import Polynomial
from edgepool.ops.compiler.replay.structure import are_alike, has_identity, taken_apart

P = ParamSpec("P")
T = TypeVar("T")
_Function = Callable[..., Any]
_recording: ContextVar[_Recorder | None] = ContextVar("recording", default=None)
_AXES = range(-8, 8)
_PLAIN = frozenset([int, bool, str])
_ALGEBRA: dict[_Function, Callable[[Polynomial, Polynomial], Polynomial | None]] = {
    operator.add: polynomials.total,
    operator.sub: polynomials.difference,
    operator.mul: polynomials.product,
    operator.floordiv: polynomials.quotient,
    operator.mod: polynomials.remainder,
}


class Diverged(Exception):
    """A guard failed: at these sizes the recorded code would have gone another way."""


class Tape:
    """A recorded call of `function`. `other` is a second argument, which shows what sizes vary.

    Arrays in the argument are open, so they must go only to opaque functions or to `pinned`.
    """

    def __init__(self, function: _Function, argument: Any, other: Any) -> None:
        recorder = _Recorder(argument, other)
        token = _recording.set(recorder)
        try:
            self._result = recorder.place(function(recorder.opened(0, True)))
            fixed, self._entries = recorder.fixed, recorder.entries
            self._fixed = [x if at in fixed else None for at, x in enumerate(recorder.values)]
        finally:
            _recording.reset(token)
            recorder.close()

    def replay(self, argument: Any) -> Any:
        """What the function gives for this argument. Raises `Diverged` if a guard fails."""
        values = self._fixed.copy()
        values[0] = argument
        for place, function, operands in self._entries:
            values[place] = function(*operands(values))
        return values[self._result]


def opaque(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a call of a pure function one entry on the tape, so that it never meets a `Size`.

    It suits whatever computes with NumPy. The integers and tensors in its result are open, and
    anything else in it is guarded to stay the same.
    """
    return _diverted(function, _Recorder.call)


def memoised(function: Callable[P, T]) -> Callable[P, T]:
    """For a pure function of sizes, whose small result its callers do not change.

    Unlike other caches, which hash their arguments, it pins no size.
    """
    cached: Any = functools.lru_cache(maxsize=1024)(function)
    return _diverted(cached, _Recorder.remembered)


def _diverted(function: Callable[P, T], recorded: _Function) -> Callable[P, T]:
    """While a tape is being recorded, calls go to the recorder's method `recorded`."""

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        if (recorder := _recording.get()) is None or named:
            return function(*arguments, **named)
        result: T = recorded(recorder, function, arguments)
        return result

    return call


def pinned(array: T) -> T:
    """For code that decides by an array's values. If it is open, guards that they stay the same."""
    if recorder := _recording.get():
        recorder.guard(are_alike, array, array.view())  # type: ignore[attr-defined]
    return array


def _arithmetic(function: _Function) -> tuple[_Function, _Function]:
    return (
        lambda a, b: a.recorder.computed(function, a, b),
        lambda a, b: a.recorder.computed(function, b, a),
    )


def _comparison(function: _Function) -> _Function:
    return lambda a, b: a.recorder.compared(function, a, b)


class Size:
    """An open integer. A tape has one for each polynomial."""

    __slots__ = ("key", "place", "polynomial", "recorder", "value")

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))

    def __init__(self, recorder: _Recorder, place: int, polynomial: Polynomial) -> None:
        self.recorder, self.place, self.polynomial = recorder, place, polynomial
        self.key = recorder, place
        self.value: int = recorder.values[place]

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.recorder.compared(operator.eq, self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.__index__(), dtype)


class _Recorder:
    """Every value has a place in `values`, where the recorded argument is the first.

    Those at the `fixed` places depend on no size, and `entries` compute the rest. `_others` holds
    the same places for the second argument, by which an integer is guessed to be fixed or open.
    """

    def __init__(self, argument: Any, other: Any) -> None:
        self.values: list[Any] = [argument]
        self.fixed: set[int] = set()
        self.entries: list[tuple[int, _Function, _Function]] = []
        self._others: list[Any] = [other]
        self._places: dict[Hashable, int] = {}
        self._objects: dict[int, int] = {}
        self._alive: list[object] = []
        self._results: dict[Hashable, Any] = {}
        self._sizes: dict[Polynomial, Size] = {}
        self._by_values: dict[Hashable, Size] = {}

    def close(self) -> None:
        """From now on a size is only its value. One that was pinned may linger in a cache."""
        vars(self).clear()

    def computed(self, function: _Function, a: Any, b: Any) -> Any:
        if (
            _recording.get() is not self
            or function not in _ALGEBRA
            or not (_is_integer(a) and _is_integer(b))
        ):
            return function(*[x.__index__() if type(x) is Size else x for x in (a, b)])
        if (result := self._results.get(key := (function, _key(a), _key(b)))) is None:
            a, b = (x if type(x) is Size and x.recorder is self else int(x) for x in (a, b))
            value = function(*[x.value if type(x) is Size else x for x in (a, b)])
            terms = [x.polynomial if type(x) is Size else polynomials.number(x) for x in (a, b)]
            polynomial = _ALGEBRA[function](*terms)
            if polynomial is not None and polynomials.is_number(polynomial):
                result = value
            elif polynomial is None or (result := self._sizes.get(polynomial)) is None:
                result = self._size(self._entry(function, *map(self.place, (a, b))), polynomial)
            self._results[key] = result
        return result

    def compared(self, function: _Function, a: Size, b: Any) -> Any:
        if a is b:
            return function(0, 0)
        if not isinstance(b, Size | int | float | np.number):
            return NotImplemented
        if _recording.get() is not self:
            return function(a.value, b)
        if (result := self._results.get(key := (function, a.key, _key(b)))) is None:
            result = self._results[key] = self.guard(function, a, b)
        return result

    def remembered(self, cached: Any, arguments: tuple[Any, ...]) -> Any:
        if (key := _key(arguments)) is arguments:
            return cached(*arguments)
        if (result := self._results.get((cached, key), self)) is self:
            result = self._results[cached, key] = cached.__wrapped__(*arguments)
        return result

    def guard(self, function: _Function, *operands: Any) -> bool:
        return self._guard(function, *map(self.place, operands))

    def call(self, function: _Function, arguments: Sequence[Any]) -> Any:
        places = tuple(map(self.place, arguments))
        if self.fixed.issuperset(places):
            return _unrecorded(function, arguments)
        place = self._entry(function, *places)
        if place not in self._results:
            self._results[place] = self.opened(place, False)
        return self._results[place]

    def place(self, x: Any) -> int:
        """The value's place. If it has open parts, an entry builds it from their places."""
        if type(x) is Size:
            return x.place if x.recorder is self else self.place(x.value)
        if (place := self._objects.get(id(x))) is not None:
            return place
        make, parts = taken_apart(x)
        key: Hashable = (x,) if type(x) in (int, str) else id(x)
        places, is_mutable = [*map(self.place, parts)], type(x) in (list, dict)
        if make is not None and not has_identity(x):
            key = make, *places
        if make is not None and not self.fixed.issuperset(places):
            place = self._entry(make, *places, key=key)
        elif (place := self._places.setdefault(key, len(self.values))) == len(self.values):
            self.values.append(x.copy() if is_mutable else x)
            self._others.append(self.values[-1])
            self.fixed.add(place)
        if not is_mutable:
            self._name(x, place)
        return place

    def opened(self, place: int, opens_arrays: bool) -> Any:
        """A stand-in for the value at a place, with open integers.

        The arrays in a storage are open too, since it gives their values only through `pinned`.
        """
        x = self.values[place]
        if type(x) is int:
            return self._recognised(place)
        if opens_arrays and isinstance(x, np.ndarray):
            self._guard(_is_of_type, place, self.place(x.dtype), self.place(x.ndim))
            opened = x.view()
        else:
            make, parts = taken_apart(x)
            if make is None or (has_identity(x) and self._is_fixed(x)):
                self._guard(operator.is_ if make else are_alike, place, self.place(x))
                return x
            whole = self._entry(_parts_of, place, self.place(make), self.place(len(parts)))
            places = [
                self._entry(operator.getitem, whole, self.place(i)) for i in range(len(parts))
            ]
            opened = make(*[self.opened(at, opens_arrays or has_identity(x)) for at in places])
            if not has_identity(x):
                return opened
        self._name(opened, place)
        return opened

    def _recognised(self, place: int) -> Size | int:
        """Guesses by its two values that an integer is a known size or is fixed, under a guard."""
        value, other = self.values[place], self._others[place]
        guess: Size | int | None = self._by_values.get((value, other))
        if value == other and (guess is None or value in _AXES):
            guess = value
        if guess is None:
            return self._size(place, None)
        self._guard(operator.eq, place, self.place(guess))
        return guess

    def _is_fixed(self, x: object) -> bool:
        return self._objects.get(id(x)) in self.fixed

    def _name(self, x: object, place: int) -> None:
        self._objects[id(x)] = place
        self._alive.append(x)  # Otherwise another object might get its id.

    def _size(self, place: int, polynomial: Polynomial | None) -> Size:
        size = Size(self, place, polynomial or polynomials.unknown(place))
        self._by_values.setdefault((size.value, self._others[place]), size)
        return self._sizes.setdefault(size.polynomial, size)

    def _guard(self, function: _Function, *places: int) -> bool:
        outcome = bool(_unrecorded(function, [self.values[place] for place in places]))
        if not self.fixed.issuperset(places):
            self._entry(_checking(function, outcome), *places)
        return outcome

    def _entry(self, function: _Function, *places: int, key: Hashable = None) -> int:
        key = key or (function, *places)
        if (place := self._places.get(key)) is None:
            only = slice(places[0], places[0] + 1)
            operands = operator.itemgetter(*places) if places[1:] else operator.itemgetter(only)
            self.values.append(_unrecorded(function, operands(self.values)))
            self._others.append(None)
            with contextlib.suppress(Exception):  # The other argument may go another way.
                self._others[-1] = _unrecorded(function, operands(self._others))
            place = self._places[key] = len(self.values) - 1
            self.entries.append((place, function, operands))
        return place


def _key(x: Any) -> Any:
    """The value itself, unless it has sizes, which are replaced by what hashes without pinning."""
    if type(x) is Size:
        return x.key
    if not isinstance(x, tuple) or _PLAIN.issuperset(map(type, x)):
        return x
    keys = tuple(map(_key, x))
    return x if all(map(operator.is_, keys, x)) else keys


def _is_integer(x: object) -> bool:
    return isinstance(x, Size | int | np.integer)


def _unrecorded(function: _Function, arguments: Sequence[Any]) -> Any:
    token = _recording.set(None)
    try:
        return function(*arguments)
    finally:
        _recording.reset(token)


@functools.cache
def _checking(function: _Function, outcome: bool) -> _Function:
    def check(*operands: Any) -> None:
        if function(*operands) != outcome:
            raise Diverged

    return check


def _is_of_type(x: Any, dtype: Any, rank: int) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == dtype and x.ndim == rank


def _parts_of(x: Any, make: _Function, count: int) -> Sequence[Any]:
    own, parts = taken_apart(x)
    if own is not make or len(parts) != count:
        raise Diverged
    return parts
