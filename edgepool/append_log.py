"""A file of checksummed entries, each whole or absent, and the entry that stores a batch.

Journals and spooled inputs use it. It does not use the wire format, which a release may change.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack
import numpy as np

from edgepool.ops.rows.batch import Batch

_FRAME = struct.Struct("<QI")
"""The length and the CRC-32 of the msgpack value that follows."""

_ARRAY = 1
_PIECE_BYTES = 2**20
_UNICODE_ERRORS = "surrogatepass"


class AppendLog:
    """Appends to an unbuffered file, and reads from it at any place."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.end = 0

    def append(self, value: object) -> int:
        """Gives the entry's offset. A write that fails leaves the earlier entries whole."""
        payload = msgpack.packb(value, default=_pack_array, unicode_errors=_UNICODE_ERRORS)
        unwritten = memoryview(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)
        offset = position = self.end
        while unwritten:
            written = os.pwrite(self.file.fileno(), unwritten, position)
            unwritten, position = unwritten[written:], position + written
        self.end = position
        return offset

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for offset in range(0, self.end, _PIECE_BYTES):
            digest.update(os.pread(self.file.fileno(), _PIECE_BYTES, offset))
        return digest.digest()

    def scan(self, offset: int = 0) -> Iterator[tuple[int, int, Any]]:
        """Each entry's start, end and value, as far as the first that a crash cut short."""
        descriptor = self.file.fileno()
        size = os.fstat(descriptor).st_size
        while (start := offset + _FRAME.size) < size:
            length, checksum = _FRAME.unpack(os.pread(descriptor, _FRAME.size, offset))
            if not 0 < length <= size - start:
                return
            payload = os.pread(descriptor, length, start)
            if zlib.crc32(payload) != checksum:
                return
            yield offset, start + length, _unpack(payload)
            offset = start + length


def batch_to_entry(batch: Batch) -> dict[str, Any]:
    failures = [(int(row), reason) for row, reason in batch.failures.items()]
    return {"rows": batch.rows, "columns": dict(batch.columns), "failures": failures}


def batch_from_entry(entry: dict[str, Any]) -> Batch:
    return Batch(entry["rows"], entry["columns"], dict(entry["failures"]))


def _pack_array(value: Any) -> msgpack.ExtType:
    array = np.asarray(value)
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return msgpack.ExtType(_ARRAY, msgpack.packb((array.dtype.str, array.shape, content)))


def _unpack_array(code: int, data: bytes) -> Any:
    dtype, shape, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape)


def _unpack(payload: bytes) -> Any:
    return msgpack.unpackb(payload, ext_hook=_unpack_array, unicode_errors=_UNICODE_ERRORS)
