"""Rows that are parsed once, before the job starts, and wait on disk.

So a faulty file is refused before any work is done, and one that changes later does no harm.
"""

import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from edgepool.inputs.source import Source
from edgepool.ops.cache import cache_folder
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.records import Records, batch_record, record_batch


class Parsed(NamedTuple):
    """Some rows, in any order, and the ids of the next rows in input order."""

    batch: Batch
    ids: list[str | int] | None = None


class SpooledSource(Source):
    def __init__(self, pieces: Iterable[Parsed]) -> None:
        self.count = 0
        try:
            self._rows, self._ids = self._temporary(), self._temporary()
            for batch, ids in pieces:
                self._rows.append(batch_record(batch))
                self.count += len(batch) + len(batch.failures)
                if ids is not None:
                    self._ids.append(ids)
        except OSError as error:
            raise InputError(
                f"Cannot keep the parsed rows in {cache_folder()}: {error.strerror}. "
                "Make room there, or set EDGEPOOL_CACHE to another folder."
            ) from None
        self.row_bytes = self._rows.end // max(self.count, 1)

    def _temporary(self) -> Records:
        """In the cache, since /tmp is often memory. It has no name, so nothing can be left over."""
        cache_folder().mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return Records(file)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._rows.digest() + self._ids.digest()).hexdigest()

    def chunks(self, skip: Array | None) -> Iterator[Batch]:
        return (record_batch(record) for _, _, record in self._rows.scan())

    def ids(self) -> Iterator[str | int] | None:
        if not self._ids.end:
            return None
        return itertools.chain.from_iterable(ids for _, _, ids in self._ids.scan())
