"""Takes apart and compares what plans are made of: tuples, lists, dicts and dataclasses."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Maker = Callable[..., Any]
_INTEGERS = frozenset([int])


def taken_apart(x: Any) -> tuple[Maker | None, Sequence[Any]]:
    """A function that makes such a value of its parts, and those. None for a value with none."""
    make, parts = _anatomy(type(x))  # type: ignore[arg-type]
    return make, parts(x)


def has_identity(x: object) -> bool:
    """Whether it is equal only to itself, as a storage is."""
    return type(x).__eq__ is object.__eq__


def are_alike(a: Any, b: Any, twins: dict[int, int] | None = None) -> bool:
    """Whether two values are built alike. A variable storage of one must match one of the other."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple and _INTEGERS.issuperset(map(type, a + b)):
        return bool(a == b)
    twins = {} if twins is None else twins
    if getattr(a, "constant", True) is None:
        if twins.setdefault(id(a), id(b)) != id(b) or twins.setdefault(~id(b), id(a)) != id(a):
            return False
    elif a is b:
        return True
    if isinstance(a, np.ndarray):
        is_same = a.__array_interface__ == b.__array_interface__
        return is_same or ((a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes())
    make, parts = _anatomy(type(a))  # type: ignore[arg-type]
    if make is None:
        return a.hex() == b.hex() if isinstance(a, float) else bool(a == b)
    own, other = parts(a), parts(b)
    return len(own) == len(other) and all(map(are_alike, own, other, itertools.repeat(twins)))


@functools.cache
def _anatomy(kind: type) -> tuple[Maker | None, Callable[[Any], Sequence[Any]]]:
    if kind is dict:
        return _dict, lambda x: (tuple(x), tuple(x.values()))
    if issubclass(kind, tuple | list):
        return _tuple if kind is tuple else _list if kind is list else kind, tuple
    if not dataclasses.is_dataclass(kind):
        return None, lambda x: ()
    fields = [field for field in dataclasses.fields(kind) if field.init]
    names = [field.name for field in fields]

    def by_name(*parts: Any) -> Any:
        return kind(**dict(zip(names, parts, strict=True)))

    def listed(x: Any) -> list[Any]:
        return [getattr(x, name) for name in names]

    make = by_name if any(field.kw_only for field in fields) else kind
    return make, operator.attrgetter(*names) if len(names) > 1 else listed


def _tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _list(*parts: Any) -> list[Any]:
    return list(parts)


def _dict(keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))
