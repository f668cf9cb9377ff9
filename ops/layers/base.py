"""What all layers share."""

import functools
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import DTypeLike

from edgepool.ops.compiler.lowering import describe
from edgepool.ops.compiler.replay.tape import opaque
from edgepool.ops.compiler.tensor import Array, Tensor, TensorInfo
from edgepool.ops.errors import ModelError, ShapeError
from edgepool.ops.immutable import immutable
from edgepool.ops.wire import pack, travels

Layout = Literal["NCHW", "NHWC"]
"""Channels on axis 1 or on the last axis, whatever the number of axes between."""

T = TypeVar("T")
MAX_TABLE_ENTRIES = 2**25


class Layer:
    """The parameters of one kind of node, with no sizes in them.

    `lower(lowering, *inputs)` checks the shapes and types that reach the layer, raising
    `ShapeError`, and returns its output or outputs. Its signature says how many inputs it takes.
    """

    lower: ClassVar[Callable[..., Tensor | tuple[Tensor, ...]]]
    tables: ClassVar[dict[str, typing.Collection[str]]] = {}
    """The choices of each parameter that has too many for a `Literal`."""

    @property
    def kind(self) -> str:
        return type(self).__name__

    @functools.cached_property
    def signature(self) -> bytes:
        """The same for two layers only if they compute the same, down to the sign of a zero."""
        return pack(self)

    def __post_init__(self) -> None:
        for name, choices in (_choices(type(self)) | self.tables).items():  # type: ignore[arg-type]
            self.choose(name, choices)

    def choose(self, parameter: str, choices: typing.Collection[Any]) -> None:
        if (value := getattr(self, parameter)) not in choices:
            raise ModelError(
                f"{type(self).__name__} has no {parameter} {value!r}. "
                f"Choose from {', '.join(map(str, choices))}."
            )


@dataclass_transform(frozen_default=True)
def layer(descriptor: type[T]) -> type[T]:
    """Makes a layer a frozen dataclass that travels."""
    return travels(immutable(descriptor))


def channel_axis(x: Tensor, layout: Layout) -> int:
    return x.axis(1 if layout == "NCHW" and x.rank > 1 else -1)


def positions(count: int) -> Array:
    """0 to `count`, for a table that lowering computes."""
    if not 0 <= count <= MAX_TABLE_ENTRIES:
        raise ShapeError(f"it needs a table of {count:,} entries, over {MAX_TABLE_ENTRIES:,}")
    return np.arange(count, dtype=np.int64)


@opaque
def counting(count: int, dtype: DTypeLike) -> Tensor:
    """`positions` as a constant."""
    return Tensor.of(positions(count), dtype)


def is_plain_vector(x: Tensor, wanted: TensorInfo) -> bool:
    """Whether a primitive can take it as a bias or a scale, with no op of its own to fuse later."""
    return x.is_constant and x.is_dense and x.info == wanted


def require_floats(*tensors: Tensor) -> None:
    if any(x.dtype.kind != "f" or x.dtype != tensors[0].dtype for x in tensors):
        raise ShapeError(f"it takes one type of float, not {' and '.join(map(describe, tensors))}")


@functools.cache
def _choices(kind: type) -> dict[str, tuple[Any, ...]]:
    hints = typing.get_type_hints(kind)
    return {k: typing.get_args(v) for k, v in hints.items() if typing.get_origin(v) is Literal}
