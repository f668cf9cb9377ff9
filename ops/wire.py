"""The msgpack form of tensors and descriptors. Nothing is ever unpickled."""

import dataclasses
import math
from typing import Any, TypeVar

import msgpack
import numpy as np

from edgepool.ops.errors import Error

VERSION = 1
"""Raised whenever a tensor or a descriptor changes its meaning on the wire."""

_TENSOR, _DESCRIPTOR = 1, 2
_HEADER_LENGTH_BYTES = 2
_DTYPES = frozenset(
    [
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"float{bits}" for bits in (16, 32, 64)),
    ]
)
_descriptors: dict[str, type] = {}
T = TypeVar("T")


class WireError(Error):
    """Bytes that are not a message of this wire version."""


def travels(descriptor: type[T]) -> type[T]:
    """Lets a dataclass be packed. Unpacking builds these classes and no others."""
    if _descriptors.setdefault(descriptor.__name__, descriptor) is not descriptor:
        raise TypeError(f"two descriptors are called {descriptor.__name__}")
    return descriptor


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether tensors may have this type."""
    return dtype.name in _DTYPES


def pack(value: object) -> bytes:
    """Packs plain values, NumPy arrays and descriptors, nested in any way."""
    packed: bytes = msgpack.packb(value, default=_extension)
    return packed


def unpack(packed: bytes | bytearray | memoryview) -> Any:
    """The inverse of `pack`, with every sequence as a tuple."""
    try:
        return msgpack.unpackb(packed, ext_hook=_value, use_list=False, strict_map_key=False)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise WireError(f"not an edgepool message of wire version {VERSION}: {error!r}") from error


def _extension(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and is_numeric(value.dtype):
        header = msgpack.packb((VERSION, value.dtype.name, value.shape))
        flat = np.ascontiguousarray(value, value.dtype.newbyteorder("<")).reshape(-1)
        length = len(header).to_bytes(_HEADER_LENGTH_BYTES, "little")
        return msgpack.ExtType(_TENSOR, b"".join((length, header, flat.view(np.uint8).data)))
    if dataclasses.is_dataclass(value) and type(value) in _descriptors.values():
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return msgpack.ExtType(_DESCRIPTOR, pack((type(value).__name__, fields)))
    raise TypeError(f"cannot pack {type(value).__name__}")


def _value(code: int, data: bytes) -> Any:
    if code == _DESCRIPTOR:
        name, fields = unpack(data)
        return _descriptors[name](**fields)
    if code != _TENSOR:
        raise ValueError(f"extension type {code}")
    start = _HEADER_LENGTH_BYTES + int.from_bytes(data[:_HEADER_LENGTH_BYTES], "little")
    version, dtype, shape = msgpack.unpackb(data[_HEADER_LENGTH_BYTES:start])
    if version != VERSION or dtype not in _DTYPES:
        raise ValueError(f"a {dtype} tensor of version {version}")
    view = np.frombuffer(data, np.dtype(dtype).newbyteorder("<"), offset=start)
    if view.size != math.prod(shape):
        raise ValueError(f"{view.size} values for the shape {shape}")
    return view.reshape(shape).astype(dtype)  # A copy: the view is unaligned and read-only.
