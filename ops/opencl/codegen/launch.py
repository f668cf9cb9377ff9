"""Describes kernels and their arguments, without a device.

Building a program takes up to seconds, so sizes are arguments, and only what decides a kernel's
form is compiled in. Arguments reach a kernel as one struct, `Operands`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import field
from typing import Literal, TypeAlias

import numpy as np

from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import MAX_ELEMENTS, Array, DType, Tensor
from edgepool.ops.immutable import immutable

LARGE = 2**16
"""An op with this many multiplications is worth the build time of a specialised kernel."""


@immutable
class Hardware:
    """What kernels need to know of a device. `lanes` is how many floats a work-item takes at once.

    Local memory is fast only where it is `dedicated`. On Mali and on CPUs it is ordinary memory.
    A device that `is_frugal` is short of memory for weights. One that `has_dot` sums the products
    of four pairs of bytes in one instruction.
    """

    is_cpu: bool
    units: int
    lanes: int
    group_limit: int
    local_bytes: int
    local_is_dedicated: bool
    allocation_limit: int
    is_frugal: bool = False
    has_float16: bool = False
    has_dot: bool = False

    @property
    def group(self) -> int:
        """The usual number of work-items in a group."""
        return min(256 if self.local_is_dedicated else 64, self.group_limit)

    @property
    def full_items(self) -> int:
        """About how many work-items keep the device busy."""
        return self.units * (1 if self.is_cpu else 1024)

    def width(self, side: int) -> int:
        """The widest vector that divides a side."""
        return next(n for n in (self.lanes, 4, 1) if side % n == 0)


@immutable
class Constant:
    """A constant tensor, which goes to the device as `pack` gives it, once for each `form`."""

    tensor: Tensor
    form: Hashable = "dense"
    pack: Callable[[Array], Array] = np.ascontiguousarray


@immutable
class DevicePointer:
    """`offset` elements into a constant, the op's input of that number, or another buffer."""

    place: Constant | int | Literal["output", "scratch", "fault", "overflow"]
    dtype: DType
    offset: int = 0
    is_written: bool = False


@immutable
class Divisor:
    """A size that a kernel divides by. GPUs have no divider, so it multiplies and shifts."""

    value: int

    @property
    def words(self) -> tuple[int, int, int]:
        shift = (self.value - 1).bit_length()
        return self.value, 2**32 * (2**shift - self.value) // self.value + 1, shift


Argument: TypeAlias = DevicePointer | Divisor | int | float | np.generic
Arguments: TypeAlias = dict[str, Argument]
Defines: TypeAlias = dict[str, int | str]


@immutable
class Launch:
    """The kernel `run` of `files`, which follow the `generated` source, on `items` work-items.

    A kernel with local memory needs groups of exactly `group`. Others take fewer if they must.
    It `is_steady` if its time depends little on the data. A kernel must not ask for its group's
    number or the global size, since a launch may be run in slices.
    """

    files: tuple[str, ...]
    arguments: Mapping[str, Argument]
    items: int
    group: int
    defines: Mapping[str, int | str] = field(default_factory=dict)
    generated: str = ""
    local_bytes: int = 0
    is_steady: bool = True


@immutable
class Variant:
    """One way to run an op."""

    name: str
    launches: tuple[Launch, ...]
    scratch_bytes: int = 0

    def fits(self, hardware: Hardware) -> bool:
        if any(launch.items > MAX_ELEMENTS for launch in self.launches):
            return False
        return self.scratch_bytes <= hardware.allocation_limit and all(
            launch.local_bytes <= hardware.local_bytes and launch.group <= hardware.group_limit
            for launch in self.launches
            if launch.local_bytes
        )


def input_of(op: Op, index: int, dtype: DType | None = None) -> DevicePointer:
    """The first element of an input, in its own strides. `dtype` may be another of its size."""
    tensor = op.inputs[index]
    values = tensor.storage.constant
    place = index if values is None else Constant(Tensor.of(values))
    return DevicePointer(place, dtype or tensor.dtype, tensor.offset)


def dense_constant(tensor: Tensor) -> DevicePointer:
    return DevicePointer(Constant(tensor), tensor.dtype)


def output_of(op: Op, dtype: DType | None = None) -> DevicePointer:
    return DevicePointer("output", dtype or op.output.dtype, op.output.offset, is_written=True)


OVERFLOW = DevicePointer("overflow", np.dtype(np.int32), is_written=True)
"""The flag that a kernel raises when a float16 value is not finite."""


def bits_of(dtype: DType) -> DType:
    """The type in which to move values that need no arithmetic."""
    return np.dtype(f"u{dtype.itemsize}")
