"""The types of the fields in a kernel's arguments. A kernel sees plain pointers and numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args, get_origin, get_type_hints

from numpy.typing import NDArray

OUTPUT, SCRATCH = -2, -1
"""The indices of a workload's output and scratch, in the list of its buffers."""


@dataclass(eq=False)
class HostPointer:
    """`offset` bytes into `base`: an array, the index of a bound buffer, or None for address 0."""

    element: ClassVar[str]
    base: NDArray[Any] | int | None = None
    offset: int = 0

    @classmethod
    def of(cls, other: HostPointer) -> Self:
        return cls(other.base, other.offset)

    def at(self, nbytes: int) -> Self:
        return type(self)(self.base, self.offset + nbytes)

    if TYPE_CHECKING:  # What kernels can do with one.

        def __add__(self, elements: Any) -> Self: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


class Bytes(HostPointer):
    element = "uint8"


class Floats(HostPointer):
    element = "float32"


class Ints(HostPointer):
    element = "int32"


class Longs(HostPointer):
    element = "int64"


class Code:
    """A kernel, which other kernels can call. It is false if it stands for none.

    It is loaded when its address is first needed, so all that are missing by then compile together.
    """

    def __init__(self, load: Callable[[], int] | None = None) -> None:
        self._load, self._address = load, 0

    def __bool__(self) -> bool:
        return self._load is not None

    @property
    def address(self) -> int:
        if not self._address and self._load is not None:
            self._address = self._load()
        return self._address


@functools.cache
def field_types(record: type) -> tuple[Any, ...]:
    """The type of each field: int, float, `Code`, a pointer, a record, or a list of records."""
    return tuple(get_type_hints(record).values())


def listed(field: Any) -> Any:
    """The record type in a field that is a list, or None for any other field."""
    return get_args(field)[0] if get_origin(field) is list else None
