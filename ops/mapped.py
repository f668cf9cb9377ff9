"""Large entries of the cache, which are mapped, so that all processes share one copy of each.

An entry is its bytes, a random token, and a CRC of its name and those. The CRC is checked once
for each stamp that the file has, so a warm start reads none of it.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edgepool.ops.cache import cache_folder, make_room, write_entry
from edgepool.ops.stamps import remembered, stamp

_TOKEN_BYTES, _CRC_BYTES = 124, 4
"""The token is long, since kernels may read a little past the end of an array."""

_LEAST_BYTES = 2**15
"""Anything smaller is made again sooner than it is mapped."""

_WHOLE, _DAMAGED = b"whole", b"damaged"
_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Python's own `mmap` keeps a descriptor for each mapping, and a model may have thousands.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype, _libc.mmap.argtypes = _POINTER, (_POINTER, _SIZE, _INT, _INT, _INT, _SIZE)
_libc.munmap.argtypes, _libc.madvise.argtypes = (_POINTER, _SIZE), (_POINTER, _SIZE, _INT)


class _Mapping:
    """An entry's bytes, which stay mapped for as long as an array refers to them."""

    def __init__(self, name: Path, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        length = size - _TOKEN_BYTES - _CRC_BYTES
        self.name, self.token = name, os.pread(file.fileno(), _TOKEN_BYTES, length)
        self.address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == _POINTER(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, self.address, size).atexit = False
        data = self.address, True
        self.__array_interface__ = {"version": 3, "shape": (length,), "typestr": "u1", "data": data}


def address_of(array: NDArray[Any]) -> int:
    """Reads the first field of NumPy's public C struct, ten times sooner than its Python ways."""
    assert isinstance(array, np.ndarray)
    return _SIZE.from_address(id(array) + object.__basicsize__).value


def load(name: Path) -> NDArray[np.uint8] | None:
    """The entry's bytes, read-only. None if it is missing or damaged."""
    with contextlib.suppress(OSError), open(cache_folder() / name, "rb", 0) as file:
        if remembered(file, _verdict(name), lambda file: _checked(name, file)) == _WHOLE:
            return np.asarray(_Mapping(name, file))
        os.unlink(file.name)
    return None


def store(name: Path, pieces: Sequence[bytes | memoryview]) -> NDArray[np.uint8] | None:
    """Writes an entry and loads it. If another process was first, its entry is the one loaded."""
    with contextlib.suppress(OSError):
        if make_room(name, sum(map(len, pieces))):
            path, crc = cache_folder() / name, zlib.crc32(os.fsencode(name))
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
                for piece in (*pieces, os.urandom(_TOKEN_BYTES)):
                    file.write(piece)
                    crc = zlib.crc32(piece, crc)
                file.write(crc.to_bytes(_CRC_BYTES))
                file.flush()
                os.utime(file.name, (0, 0))  # So even a write in this tick changes the stamp.
                os.link(file.name, path)
            with open(path, "rb", 0) as written:
                if (now := stamp(written)) and not os.fstat(written.fileno()).st_mtime:
                    write_entry(_verdict(name), now + _WHOLE)
    return load(name)


def identity(array: NDArray[Any]) -> bytes:
    """The same for two arrays only if they are equal. One that is in an entry is not read."""
    form = f"{array.dtype.str} {array.shape}"
    if mapping := _mapping_of(array):
        place = address_of(array) - mapping.address
        return mapping.token + f"{form} {array.strides} {place};".encode()
    return hashlib.sha256(np.ascontiguousarray(array).data).digest() + f"{form};".encode()


def derived(
    source: NDArray[Any], form: str, derive: Callable[[NDArray[Any]], NDArray[Any]]
) -> NDArray[np.uint8]:
    """The bytes of `derive(source)`. If `source` is in an entry, they are kept beside that."""

    def made() -> NDArray[np.uint8]:
        return derive(source).reshape(-1).view(np.uint8)

    if source.nbytes < _LEAST_BYTES or (mapping := _mapping_of(source)) is None:
        return made()
    digest = hashlib.sha256(identity(source) + form.encode()).hexdigest()
    if (found := load(name := mapping.name.with_name(digest[:32]))) is None:
        found = store(name, [(fresh := made()).data])
        return fresh if found is None else found
    return found


def release(array: NDArray[Any]) -> None:
    """Gives up this process's pages of a dense array in an entry. They come back if it is read."""
    if array.nbytes >= _LEAST_BYTES and _mapping_of(array):
        before = address_of(array) % mmap.PAGESIZE
        _libc.madvise(address_of(array) - before, before + array.nbytes, mmap.MADV_DONTNEED)


def _mapping_of(array: NDArray[Any]) -> _Mapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _Mapping) else None


def _verdict(name: Path) -> Path:
    return name.with_name(f"{name.name}.checked")


def _checked(name: Path, file: BinaryIO) -> bytes:
    left, crc = os.fstat(file.fileno()).st_size - _CRC_BYTES, zlib.crc32(os.fsencode(name))
    while left > 0 and (piece := file.read(min(left, 2**18))):
        left, crc = left - len(piece), zlib.crc32(piece, crc)
    return _WHOLE if file.read() == crc.to_bytes(_CRC_BYTES) else _DAMAGED
