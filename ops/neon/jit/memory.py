"""Addresses in a kernel's arguments. Workloads build them; in a kernel they are plain pointers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from edgepool.ops.compiler.tensor import Array

OUTPUT, SCRATCH = -2, -1
"""Where a workload's own buffers stand in the list that starts with its inputs."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """`offset` bytes into an array, into the buffer bound at an index, or with None, null."""

    element: ClassVar[str]
    base: Array | int | None = None
    offset: int = 0

    @classmethod
    def of(cls, other: Pointer) -> Self:
        return cls(other.base, other.offset)

    def at(self, nbytes: int) -> Self:
        return type(self)(self.base, self.offset + nbytes)

    if TYPE_CHECKING:  # What kernels can do with one.

        def __add__(self, elements: Any) -> Self: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...


class Bytes(Pointer):
    element = "uint8"


class Floats(Pointer):
    element = "float32"


class Ints(Pointer):
    element = "int32"


class Longs(Pointer):
    element = "int64"


@dataclass(frozen=True)
class Code:
    """A loaded kernel, which other kernels can call."""

    address: int = 0
