"""Keeps a finished job's journal in the cache, so that its output can be updated later.

A job without `--update` leaves no file beside its output. The copy is encrypted under the digest of
the output, so it tells nothing once that is deleted, and never stands for one that was edited.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from edgepool.ops.cache import cache_folder, make_room
from edgepool.ops.files import atomic_write

_PRIVATE, _NONCE_BYTES, _BLOCK_BYTES = 0o600, 16, 2**20


def store(journal: Path, output: Path) -> None:
    with contextlib.suppress(OSError), journal.open("rb") as file:
        if make_room(name := _name(output), journal.stat().st_size):
            with atomic_write(cache_folder() / name, _PRIVATE, durable=False) as copy:
                copy.write(nonce := os.urandom(_NONCE_BYTES))
                copy.writelines(_ciphered(file, output, nonce))


@contextlib.contextmanager
def stored(output: Path) -> Iterator[BinaryIO]:
    """The output's journal, or else bytes that are no whole journal."""
    with tempfile.TemporaryFile(dir=output.parent) as journal:
        with (
            contextlib.suppress(OSError),
            open(cache_folder() / _name(output), "rb") as file,
        ):
            nonce = file.read(_NONCE_BYTES).ljust(_NONCE_BYTES)
            journal.writelines(_ciphered(file, output, nonce))
        journal.flush()
        yield journal


def forget(output: Path) -> None:
    with contextlib.suppress(OSError):
        (cache_folder() / _name(output)).unlink()


def _ciphered(file: BinaryIO, output: Path, nonce: bytes) -> Iterator[bytes]:
    """In counter mode, encrypting and decrypting are the same."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    with output.open("rb") as published:
        key = hashlib.file_digest(published, "sha256").digest()
    cipher = Cipher(algorithms.AES(key), modes.CTR(nonce)).encryptor()
    while block := file.read(_BLOCK_BYTES):
        yield cipher.update(block)


def _name(output: Path) -> Path:
    return Path("journals", hashlib.sha256(os.fsencode(os.path.realpath(output))).hexdigest())
