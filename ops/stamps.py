"""Remembers what was learnt by reading a file, for as long as the file has not changed.

A program can put a file's size and modification time back after an edit, but not its change time.
A stamp also holds the boot's id, since a power cut can damage a file and leave all its times.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from edgepool.ops.cache import RELEASE, read_entry, write_entry

SETTLING_SECONDS = 2.0
"""A file that changed more lately could change again and keep the same times."""

_WITHOUT_CHANGE_TIME = ("vfat", "msdos", "exfat", "ntfs", "fuse", "cifs", "smb", "9p", "vboxsf")


def stamp(file: BinaryIO) -> bytes | None:
    """It differs after any change to the file. None where the file system cannot promise that."""
    with contextlib.suppress(OSError):
        status = os.fstat(file.fileno())
        if _keeps_change_time(status.st_dev):
            place, times = (status.st_dev, status.st_ino), (status.st_mtime_ns, status.st_ctime_ns)
            return f"{_boot()} {place} {status.st_size} {times};".encode()
    return None


def remembered(file: BinaryIO, name: Path, read: Callable[[BinaryIO], bytes]) -> bytes:
    """What `read` gives for the file. The entry `name` keeps that under the file's stamp."""
    before = stamp(file)
    if before and (known := read_entry(name)) and known.startswith(before):
        return known[len(before) :]
    is_settled = abs(time.time() - os.fstat(file.fileno()).st_ctime) >= SETTLING_SECONDS
    if before and is_settled:
        # A write through a mapping is timed on a clean page only.
        with contextlib.suppress(OSError):
            os.fdatasync(file.fileno())
    answer = read(file)
    if before and is_settled and stamp(file) == before:
        write_entry(name, before + answer)
    return answer


def fact(path: Path, subject: str, read: Callable[[BinaryIO], bytes]) -> bytes:
    """`remembered`, for one of the user's files."""
    key = f"{RELEASE} {subject} ".encode() + os.fsencode(os.path.realpath(path))
    with open(path, "rb") as file:
        return remembered(file, Path("file-facts", hashlib.sha256(key).hexdigest()[:32]), read)


def file_digest(path: Path) -> bytes:
    return fact(path, "sha256", lambda file: hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]


@functools.cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.lru_cache(maxsize=1)
def _mounts(second: int) -> list[bytes]:
    """Read again in each `second`, since a stick that is plugged in may take a known number."""
    return Path("/proc/self/mountinfo").read_bytes().splitlines()


def _keeps_change_time(device: int) -> bool:
    number = f" {os.major(device)}:{os.minor(device)} ".encode()
    kinds = (line.partition(b" - ")[2] for line in _mounts(int(time.monotonic())) if number in line)
    return not any(os.fsdecode(kind).startswith(_WITHOUT_CHANGE_TIME) for kind in kinds)
