"""The msgpack form of tensors and descriptors. Nothing is ever unpickled."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import msgpack
import numpy as np

from edgepool.ops.conforming import check_fields
from edgepool.ops.errors import Error

VERSION = 1
"""Goes up whenever a tensor or a descriptor changes its meaning on the wire."""

PIECE_BYTES = 2**20
"""Redis refuses a value over 512 MB, and a slow link must carry a piece within a time-out."""

Piece: TypeAlias = bytes | memoryview

_TENSOR, _DESCRIPTOR = 1, 2
_EXT_32, _EXT_32_MARKER = struct.Struct(">BIb"), 0xC9
_SMALL_BYTES = 2**16
_HEADER_LENGTH_BYTES = 2
_DTYPES = frozenset(
    [
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"float{bits}" for bits in (16, 32, 64)),
    ]
)
_descriptors: dict[str, type] = {}
_names: dict[type, str] = {}
_fields: dict[type, dict[str, str]] = {}
"""For each descriptor, the attribute that each field on the wire stands for."""

T = TypeVar("T")


class WireError(Error):
    """Bytes that are not a message of this wire version."""


def travels(descriptor: type[T]) -> type[T]:
    """Lets a dataclass be packed under its class name. Unpacking builds no other classes."""
    return travels_as(descriptor.__name__)(descriptor)


def travels_as(name: str, **renamed: str) -> Callable[[type[T]], type[T]]:
    """`travels` under the names that stored jobs know, for a class or fields renamed since.

    Each keyword is a field, and its value is that field's name on the wire.
    """

    def register(descriptor: type[T]) -> type[T]:
        if _descriptors.setdefault(name, descriptor) is not descriptor:
            raise TypeError(f"two descriptors are called {name}")
        fields = dataclasses.fields(descriptor)  # type: ignore[arg-type]
        _names[descriptor] = name
        _fields[descriptor] = {renamed.get(f.name, f.name): f.name for f in fields}
        return descriptor

    return register


def descriptors() -> dict[type, tuple[str, dict[str, str]]]:
    """Each class that travels, with its name on the wire and the attribute for each field there."""
    return {kind: (name, _fields[kind]) for kind, name in _names.items()}


def as_packed(value: object) -> tuple[str, dict[str, Any]] | None:
    """A descriptor's name and fields as `pack` writes them. None for any other value."""
    if type(value) not in _names:
        return None
    fields = {key: getattr(value, field) for key, field in _fields[type(value)].items()}
    return _names[type(value)], _in_use(value, fields)


@functools.lru_cache(maxsize=64)  # NumPy takes microseconds to work out a type's name.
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
    """One msgpack stream of the values, in pieces.

    A large array's header is a piece of its own, and the pieces after it are the array's memory.
    """
    pieces: list[Piece] = []
    small = bytearray()
    for value in values:
        parts = _parts(value)
        is_large = len(parts[-1]) > _SMALL_BYTES
        if small and (is_large or len(small) > PIECE_BYTES - _SMALL_BYTES):
            pieces.append(memoryview(small))
            small = bytearray()
        if not is_large:
            small += b"".join(parts)
            continue
        for part in parts:
            view = memoryview(part)
            pieces.extend(view[at : at + PIECE_BYTES] for at in range(0, len(view), PIECE_BYTES))
    return [*pieces, memoryview(small)] if small else pieces


def unpack_pieces(pieces: Iterable[Piece]) -> list[Any]:
    """The inverse of `pack_pieces`, however the stream was cut."""
    unpacker = msgpack.Unpacker(
        ext_hook=_value, use_list=False, strict_map_key=False, max_buffer_size=0
    )
    values: list[Any] = []
    fed, unpacked, rest = 0, 0, iter(pieces)
    with _checked():
        for piece in rest:
            if fed == unpacked and _is_tensor_header(piece):
                values.append(_filled(piece[_EXT_32.size :], rest))
                continue
            unpacker.feed(piece)
            fed += len(piece)
            for value in unpacker:
                values.append(value)
                unpacked = unpacker.tell()
        if fed != unpacked:
            raise ValueError("the stream is cut short")
    return values


def _is_tensor_header(piece: Piece) -> bool:
    if len(piece) < _EXT_32.size:
        return False
    marker, _, code = _EXT_32.unpack_from(piece)
    own_length = _EXT_32.size + _header_length(piece[_EXT_32.size :])
    return (marker, code, own_length) == (_EXT_32_MARKER, _TENSOR, len(piece))


def _filled(header: Piece, pieces: Iterator[Piece]) -> np.ndarray[Any, Any]:
    """Reads a large tensor from the next pieces, with one copy where msgpack would make three."""
    dtype, shape = _described(header)
    flat = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    at = 0
    while at < len(flat):
        if (piece := next(pieces, None)) is None:
            raise ValueError("the stream is cut short")
        flat.data[at : at + len(piece)] = piece
        at += len(piece)
    return flat.view(dtype).reshape(shape).astype(dtype.name, copy=False)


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
    return _EXT_32.pack(_EXT_32_MARKER, len(header) + len(elements), _TENSOR) + header, elements


def _tensor(array: np.ndarray[Any, Any]) -> tuple[bytes, memoryview]:
    header = msgpack.packb((VERSION, array.dtype.name, array.shape))
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header, flat.view(np.uint8).data


def _extension(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and is_numeric(value.dtype):
        return msgpack.ExtType(_TENSOR, b"".join(_tensor(value)))
    if descriptor := as_packed(value):
        return msgpack.ExtType(_DESCRIPTOR, pack(descriptor))
    raise TypeError(f"cannot pack {type(value).__name__}")


def _in_use(descriptor: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Leaves out empty defaults, so that an older board takes a job that needs nothing new."""
    names, kind = _fields[type(descriptor)], type(descriptor)
    return {
        key: value
        for key, value in fields.items()
        if value is not getattr(kind, names[key], kind) or value
    }


def _value(code: int, data: bytes) -> Any:
    if code == _DESCRIPTOR:
        name, stored = unpack(data)
        descriptor = _descriptors[name]
        fields = {_fields[descriptor][key]: value for key, value in dict(stored).items()}
        check_fields(descriptor, fields)
        return descriptor(**fields)
    if code != _TENSOR:
        raise ValueError(f"extension type {code}")
    dtype, shape = _described(data)
    view = np.frombuffer(data, dtype, offset=_header_length(data))
    if view.size != math.prod(shape):
        raise ValueError(f"{view.size} values for the shape {shape}")
    return view.reshape(shape).astype(dtype.name)  # A copy: the view is unaligned and read-only.


def _header_length(tensor: Piece) -> int:
    return _HEADER_LENGTH_BYTES + int.from_bytes(tensor[:_HEADER_LENGTH_BYTES], "little")


def _described(tensor: Piece) -> tuple[np.dtype[Any], list[int]]:
    version, dtype, shape = msgpack.unpackb(tensor[_HEADER_LENGTH_BYTES : _header_length(tensor)])
    if version != VERSION or dtype not in _DTYPES:
        raise ValueError(f"a {dtype} tensor of version {version}")
    return np.dtype(dtype).newbyteorder("<"), shape
