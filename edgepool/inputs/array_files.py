"""Reads .npy and .npz files a few rows at a time, so that they may be larger than memory."""

import contextlib
import io
import math
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from edgepool.inputs.source import CHUNK_BYTES, file_version, unreadable
from edgepool.inputs.spool import keeping, nameless_file
from edgepool.ops.compiler.tensor import Array, DType, Shape
from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable

_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_HEADER_BYTES = 2**14


@immutable
class StoredArray:
    """A .npy file, or the `member` of a .npz, whose values start at `offset`."""

    path: Path
    member: str | None
    version: bytes
    offset: int
    shape: Shape
    fortran_order: bool
    dtype: DType

    def slices(self, step: int, stop: int) -> Iterator[Array]:
        """The first `stop` rows, `step` at a time."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with _opened(self.path, self.member) as file:
            file.seek(self.offset)
            whole = self._by_columns(file) if self.fortran_order else None
            for start in range(0, stop, step):
                count = min(step, stop - start)
                if whole is None:
                    rows = np.frombuffer(file.read(count * row_bytes), self.dtype)
                else:
                    rows = np.array(whole[start : start + count], order="C")
                if file_version(self.path.stat()) != self.version:
                    raise InputError(f"{self.path} changed while the job ran. Run the job again.")
                yield rows.reshape(count, *self.shape[1:])

    def _by_columns(self, file: IO[bytes]) -> Array:
        """A row is spread over the whole array, which is mapped. A member is unpacked first."""
        if self.member is None:
            return np.memmap(file, self.dtype, "r", self.offset, self.shape, "F")
        with keeping(), open(nameless_file(file).fileno(), "r+b", closefd=False) as copy:
            shutil.copyfileobj(file, copy, CHUNK_BYTES)
            return np.memmap(copy, self.dtype, "r", 0, self.shape, "F")

    def checksums(self, rows: int) -> Iterator[int]:
        """CRC-32s that cover the first `rows` rows. A .npz already has one for each member."""
        if self.member is not None:
            with _explained(self.path), zipfile.ZipFile(self.path) as archive:
                yield archive.getinfo(self.member).CRC
            return
        values = math.prod(self.shape if self.fortran_order else (rows, *self.shape[1:]))
        with _opened(self.path, None) as file:
            file.seek(self.offset)
            for left in range(values * self.dtype.itemsize, 0, -CHUNK_BYTES):
                yield zlib.crc32(file.read(min(left, CHUNK_BYTES)))

    def has_twin(self, known: Collection[Path]) -> bool:
        """Whether a file beside it, and not among the `known`, has the same size and times."""
        others = (path for path in self.path.parent.iterdir() if path not in known)
        return any(
            file_version(path.stat()) == self.version and not path.samefile(self.path)
            for path in others
            if path.is_file()
        )


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """By key. The one array of a .npy file has the key ""."""
    with _explained(path):
        with path.open("rb") as file:
            is_single = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
        if is_single:
            return {"": _header(path, None, path.stat().st_size)}
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
        # Python unpacks the other methods in one piece, however large that turns out to be.
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise ValueError("it is packed in a way that NumPy does not write")
        return {m.filename[:-4]: _header(path, m.filename, m.file_size) for m in members}


def _header(path: Path, member: str | None, size: int) -> StoredArray:
    with _opened(path, member) as stored:
        file = io.BytesIO(stored.read(_HEADER_BYTES))  # NumPy would read any length that it claims.
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        offset = file.tell()
    if not dtype.hasobject and size < offset + math.prod(shape) * dtype.itemsize:
        raise InputError(f"{path} is cut short of its {list(shape)} values. Copy or save it again.")
    return StoredArray(path, member, file_version(path.stat()), offset, shape, fortran, dtype)


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with _explained(path), path.open("rb") as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as stored:
                yield stored


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a whole NumPy file ({error}). Write it with numpy.save or numpy.savez."
        ) from None


def whole_array(path: Path) -> Array:
    with _opened(path, None) as file:
        return npy.read_array(file, allow_pickle=False)
