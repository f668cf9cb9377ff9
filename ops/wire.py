"""The msgpack form of tensors and descriptors. Nothing is ever unpickled."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import msgpack
import numpy as np

from edgepool.ops.errors import Error

VERSION = 1
"""Raised whenever a tensor or a descriptor changes its meaning on the wire."""

PIECE_BYTES = 2**20
"""Redis refuses a value over 512 MB, and a slow link must carry a piece within a time-out."""

Piece: TypeAlias = bytes | memoryview

_TENSOR, _DESCRIPTOR = 1, 2
_EXT_32 = struct.Struct(">BIb")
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
    with _checked():
        return msgpack.unpackb(packed, ext_hook=_value, use_list=False, strict_map_key=False)


def pack_pieces(values: Iterable[object]) -> list[Piece]:
    """One msgpack stream of the values, in pieces. Those of a large array are its own memory."""
    pieces: list[Piece] = []
    small = bytearray()
    for part in (part for value in values for part in _parts(value)):
        if small and len(small) + len(part) > PIECE_BYTES:
            pieces.append(memoryview(small))
            small = bytearray()
        if len(part) > PIECE_BYTES:
            starts = range(0, len(part), PIECE_BYTES)
            pieces.extend(memoryview(part)[at : at + PIECE_BYTES] for at in starts)
        else:
            small += part
    return [*pieces, memoryview(small)] if small else pieces


def unpack_pieces(pieces: Iterable[Piece]) -> list[Any]:
    """The inverse of `pack_pieces`, however the stream was cut."""
    unpacker = msgpack.Unpacker(
        ext_hook=_value, use_list=False, strict_map_key=False, max_buffer_size=0
    )
    values: list[Any] = []
    length = 0
    for piece in pieces:
        length += len(piece)
        with _checked():
            unpacker.feed(piece)
            values.extend(unpacker)
    with _checked():
        if unpacker.tell() != length:
            raise ValueError("the stream is cut short")
    return values


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise WireError(f"not an edgepool message of wire version {VERSION}: {error!r}") from error


def _parts(value: object) -> tuple[Piece, ...]:
    if not (isinstance(value, np.ndarray) and is_numeric(value.dtype)):
        return (pack(value),)
    header, elements = _tensor(value)
    return _EXT_32.pack(0xC9, len(header) + len(elements), _TENSOR) + header, elements


def _tensor(array: np.ndarray[Any, Any]) -> tuple[bytes, memoryview]:
    header = msgpack.packb((VERSION, array.dtype.name, array.shape))
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header, flat.view(np.uint8).data


def _extension(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and is_numeric(value.dtype):
        return msgpack.ExtType(_TENSOR, b"".join(_tensor(value)))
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
