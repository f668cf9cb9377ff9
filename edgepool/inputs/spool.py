"""Rows that are parsed once, before the job starts, and wait on disk.

So a faulty file is refused before any work is done, and one that changes later does no harm.
"""

import contextlib
import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from edgepool.append_log import AppendLog, batch_from_entry, batch_to_entry
from edgepool.inputs.source import Source
from edgepool.ops.cache import cache_folder
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch


class Parsed(NamedTuple):
    """Some rows, in any order, and the ids of the next rows in input order."""

    batch: Batch
    ids: list[str | int] | None = None


class SpooledSource(Source):
    def __init__(self, pieces: Iterable[Parsed]) -> None:
        self.count = 0
        with keeping():
            self._rows, self._ids = AppendLog(nameless_file(self)), AppendLog(nameless_file(self))
            for batch, ids in pieces:
                self._rows.append(batch_to_entry(batch))
                self.count += len(batch) + len(batch.failures)
                if ids is not None:
                    self._ids.append(ids)
        self.row_bytes = self._rows.end // max(self.count, 1)

    @property
    def fingerprint(self) -> str:
        """Journals of format 1 hold this same digest, so the entries' bytes must not change."""
        return hashlib.sha256(self._rows.digest() + self._ids.digest()).hexdigest()

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        return (batch_from_entry(entry) for _, _, entry in self._rows.scan())

    def ids(self) -> Iterator[str | int] | None:
        if not self._ids.end:
            return None
        return itertools.chain.from_iterable(ids for _, _, ids in self._ids.scan())


def nameless_file(owner: object) -> BinaryIO:
    """A file that goes when its `owner` does. It is in the cache, since /tmp is often memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
    except OSError:  # The cache is on a read-only disk.
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Explains a cache folder that is full or cannot be written."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep the input's rows in {cache_folder()}: {error.strerror}. "
            "Make room there, or set EDGEPOOL_CACHE to another folder."
        ) from None
