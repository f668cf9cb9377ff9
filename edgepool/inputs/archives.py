"""Lists and reads the files in zip and tar archives, without unpacking them."""

import bz2
import contextlib
import copy
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from edgepool.ops.errors import InputError

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz")
DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,  # A zip member that is encrypted, or packed in a way that Python lacks.
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
_PIECE_BYTES = 2**20
_UTF8_FLAG = 0x800
_DEFLATE64 = 9
_TAR_METADATA = b"LKxgX"
"""The types of the tar members that hold a long name, a long link or pax attributes."""

_MAX_METADATA_BYTES = 2**25
_PACKED_PIECE_BYTES = 2**8
"""So few bytes of Deflate64 or LZMA cannot unpack to more than ten megabytes."""


Reader = Callable[[int, int], bytes]
"""From a member's place and size to its content. It is fastest in stored order."""


class Member(NamedTuple):
    """`place` is its number in a zip, or its offset in a tar. Links and devices have none."""

    name: str
    place: int | None
    size: int
    version: bytes


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def version(size: int, checksum: int) -> bytes:
    return b"%d %d" % (size, checksum)


def members(path: Path) -> Iterator[Member]:
    """The files, in the order in which they are stored."""
    try:
        yield from _zip_members(path) if _is_zip(path) else _tar_members(path)
    except DAMAGE as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{path} is not a whole archive ({cause}). Copy it again.") from None


@contextlib.contextmanager
def reader(path: Path) -> Iterator[Reader]:
    if _is_zip(path):
        with zipfile.ZipFile(path) as zipped:
            yield lambda place, size: _unzipped(zipped, zipped.infolist()[place])
        return
    with tarfile.open(path) as tar:

        def read(place: int, size: int) -> bytes:
            tar.fileobj.seek(place)
            return tar.fileobj.read(size)

        yield read


def _unzipped(zipped: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """Stops as soon as the member proves larger than it says, which `ZipFile.read` does not."""
    content = io.BytesIO()
    for piece in _pieces(zipped, info):
        content.write(piece)
        if content.tell() > info.file_size:
            raise zipfile.BadZipFile(f"it is larger than the {info.file_size:,} bytes it states")
    if zlib.crc32(content.getvalue()) != info.CRC:
        raise zipfile.BadZipFile("its checksum is wrong")
    return content.getvalue()


def _pieces(zipped: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    """`zipfile` lacks Deflate64, and unpacks bzip2 without a bound, so it reads those as stored."""
    method, unchecked = info.compress_type, copy.copy(info)
    del unchecked.CRC
    unchecked.file_size = info.file_size + 1
    if method in (_DEFLATE64, zipfile.ZIP_BZIP2):
        unchecked.compress_type, unchecked.file_size = zipfile.ZIP_STORED, info.compress_size
    with zipped.open(unchecked) as member:
        step = _PACKED_PIECE_BYTES if method in (_DEFLATE64, zipfile.ZIP_LZMA) else _PIECE_BYTES
        vars(member)["MIN_READ_SIZE"] = step
        pieces = iter(lambda: member.read(step), b"")
        if method == _DEFLATE64:
            import inflate64

            yield from map(inflate64.Inflater().inflate, pieces)
        elif method == zipfile.ZIP_BZIP2:
            with bz2.open(member) as unpacked:
                yield from iter(lambda: unpacked.read(_PIECE_BYTES), b"")
        else:
            yield from pieces


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as zipped:
        for place, info in enumerate(zipped.infolist()):
            name = _zip_name(info).replace("\\", "/")  # As Windows PowerShell writes them.
            if not name.endswith("/"):
                yield Member(name, place, info.file_size, version(info.file_size, info.CRC))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write names in UTF-8, often without the flag that says so."""
    if not info.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


class _BoundedHeader(tarfile.TarInfo):
    """`tarfile` reads a long name or a pax header whole, at whatever size it claims."""

    def _proc_member(self, tar: tarfile.TarFile) -> object:
        if self.type in _TAR_METADATA and self.size > _MAX_METADATA_BYTES:
            raise tarfile.TarError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path, tarinfo=_BoundedHeader) as tar:
        while (info := tar.next()) is not None:
            vars(tar)["members"].clear()  # `tarfile` would keep every member in memory.
            if info.isfile() and not info.issparse():
                yield Member(info.name, info.offset_data, info.size, _tar_version(tar, info))
            elif not info.isdir():
                yield Member(info.name, None, 0, b"")
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it stops before its end mark")


def _tar_version(tar: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
    """A tar keeps no checksum of a file, and its times are often all zero."""
    tar.fileobj.seek(info.offset_data)
    checksum = 0
    for start in range(0, info.size, _PIECE_BYTES):
        checksum = zlib.crc32(tar.fileobj.read(min(_PIECE_BYTES, info.size - start)), checksum)
    return version(info.size, checksum)
