"""Records in input order and in bounded memory, from rows that may have no end."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias

from edgepool.inputs.memory import detached, row_bytes, row_count
from edgepool.jobs.carrying import started
from edgepool.jobs.engine import Engine
from edgepool.jobs.opening import Opened
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.options import JobOptions
from edgepool.outputs.named import Named
from edgepool.outputs.pictures import saving_pictures
from edgepool.outputs.records import records
from edgepool.scheduler.client.request import JobRequest

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept

Record: TypeAlias = dict[str, Any]
_GATHERING_SECONDS = 0.05
"""A slow source, such as a camera, does not have to fill a chunk before its rows run."""
_CHUNK_SECONDS, _CHUNK_BYTES, _CHUNK_ROWS = 1.0, 2**25, 2**12
_TELLING_REFUSALS = 16
"""If so many rows are refused before any runs, the fault lies with the job and not with them."""
_RunChunk: TypeAlias = Callable[[list[Any], int], Iterator[Record]]


def job_records(
    engine: Engine, opened: Opened, options: JobOptions, first: int = 0
) -> Iterator[Record]:
    """A row that failed gives `{"id", "error"}`. Rows without ids are numbered from `first`."""
    pipeline, source, paths = opened
    ids = source.ids() or itertools.count()
    if first and not (paths or options.id_column):
        ids = (id + first if isinstance(id, int) else id for id in ids)
    elif first and source.ids() is None:
        raise InputError("Give a stream its tables and arrays as a list of paths.")
    early: dict[int, list[Record]] = {}
    due = 0
    run = started(engine, JobRequest(pipeline, source, options))
    with contextlib.closing(run.batches()) as batches:
        for batch in saving_pictures(pipeline.form, source.ids(), batches, first):
            early.update(_by_row(pipeline.form, batch, source.kept))
            while due in early:
                id = next(ids)
                yield from (record | {"id": id} for record in early.pop(due))
                due += 1


def _by_row(form: ResultForm, batch: Batch, kept: "Kept | None") -> dict[int, list[Record]]:
    found: dict[int, list[Record]] = {row: [] for row in batch.rows.tolist()}
    if len(flat := form.flattened(form.visible(batch))):
        for record in records(form, Named(flat.rows.tolist(), flat, kept and kept.of(flat.rows))):
            found[record["id"]].append(record)
    return found | {row: [{"id": row, "error": why}] for row, why in batch.failures.items()}


def chunked_records(rows: Iterable[Any], run: _RunChunk, at_once: int) -> Iterator[Record]:
    """Runs the rows as one small job after another, with up to `at_once` of them under way.

    `run` takes a chunk and the number of its first row. The rows are read in the caller's thread.
    """
    refused: list[Record] = []
    with contextlib.closing(_in_chunks(rows, run, at_once)) as found:
        for record in found:
            if not isinstance(record, _Refusal):
                yield from map(dict, refused)
                yield record
                yield from (dict(x) if isinstance(x, _Refusal) else x for x in found)
                return
            refused.append(record)
            if len(refused) == _TELLING_REFUSALS:
                break
    if refused:
        raise InputError(refused[0]["error"])


class _Refusal(dict[str, Any]):
    """The record of a row that no job takes, even alone."""


def _halving(run: _RunChunk, chunk: list[Any], first: int) -> Iterable[Record]:
    """A chunk that is refused runs in halves, so that one odd row does not end the stream."""
    try:
        return run(chunk, first)
    except InputError as error:
        if len(chunk) == 1:
            row = chunk[0]
            ids = [os.fspath(row)] if isinstance(row, str | os.PathLike) else None
            numbers = range(first, first + row_count(row))
            return [_Refusal(id=id, error=str(error)) for id in ids or numbers]
    head, tail = chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]
    return [*_halving(run, head, first), *_halving(run, tail, first + sum(map(row_count, head)))]


def _in_chunks(rows: Iterable[Any], run: _RunChunk, at_once: int) -> Generator[Record, None, None]:
    rest, size, first = iter(rows), 1, 0
    pending: collections.deque[Future[list[Record]]] = collections.deque()

    def finish(chunk: list[Any], first: int) -> list[Record]:
        nonlocal size
        start = time.monotonic()
        found = list(_halving(run, chunk, first))
        fitting = _CHUNK_SECONDS * len(chunk) / (time.monotonic() - start)
        size = int(max(min(fitting, 4 * size, _CHUNK_ROWS), 1))
        return found

    with ThreadPoolExecutor(at_once) as threads:
        while True:
            chunk: list[Any] = []
            is_flowing = False
            try:
                is_flowing = _gather(rest, size, chunk)
            finally:  # If the source raises, the rows that it gave still come first.
                if chunk and at_once == 1:  # In the caller's thread, Ctrl-C stops it at once.
                    yield from finish(chunk, first)
                elif chunk:
                    pending.append(threads.submit(finish, chunk, first))
                first += sum(map(row_count, chunk))
                while len(pending) >= (at_once if is_flowing else 1):
                    yield from pending.popleft().result()
            if not chunk:
                return


def _gather(rows: Iterator[Any], size: int, chunk: list[Any]) -> bool:
    """Fills a chunk, and says whether the source kept up."""
    deadline, held = time.monotonic() + _GATHERING_SECONDS, 0
    for row in rows:
        chunk.append(row := detached(row))
        held += row_bytes(row)
        is_slow = time.monotonic() > deadline
        if is_slow or len(chunk) >= size or held >= _CHUNK_BYTES:
            return not is_slow
    return False
