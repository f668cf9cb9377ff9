"""Frozen dataclasses that are quick to import.

`dataclass(frozen=True)` compiles six methods for each class, which for all of edgepool's takes
nearly as long as importing NumPy. Here five are shared, and `__init__` is compiled when it is first
used, as in any one command most never are.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def immutable(kind: type[T], /) -> type[T]: ...
@overload
def immutable(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(kind: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """`dataclass(frozen=True)`, for a class that defines none of the methods that this adds."""
    if kind is None:
        return functools.partial(immutable, eq=eq, kw_only=kw_only)
    kind.__doc__ = kind.__doc__ or kind.__name__  # `dataclass` would make one from `__init__`.
    dataclass(kind, init=False, eq=False, repr=False, kw_only=kw_only)
    kind.__init__ = _LateInit(kind)
    kind.__repr__, kind.__setattr__, kind.__delattr__ = _represent, _set_once, _refuse
    if eq:
        key = operator.attrgetter("__class__", *(own.name for own in fields(kind) if own.compare))
        kind.__eq__ = lambda a, b: key(a) == key(b) if type(a) is type(b) else NotImplemented
        kind.__hash__ = lambda self: hash(key(self))
    return kind


class _LateInit:
    """Replaces itself with the `__init__` that `dataclass` writes for a subclass with no fields."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        kind = self._kind
        twin: Any = type(kind.__name__, (kind,), {"__module__": kind.__module__, "__doc__": "-"})
        kind.__init__ = dataclass(twin, eq=False, repr=False).__init__
        return kind.__init__.__get__(instance, owner)


def _represent(self: Any) -> str:
    shown = (f"{own.name}={getattr(self, own.name)!r}" for own in fields(self) if own.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _set_once(self: Any, name: str, value: object) -> None:
    if name in (own := self.__dict__) or name not in self.__dataclass_fields__:
        _refuse(self, name)
    own[name] = value


def _refuse(self: object, name: str) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r}")
