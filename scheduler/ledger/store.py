"""How batches, graphs and a job's stages are stored in Redis."""

import hashlib
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace

from edgepool.ops import wire
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch, RowStep
from edgepool.ops.rows.children import Splitter
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import PoolFull
from edgepool.scheduler.ledger.script import key

_hashes: weakref.WeakKeyDictionary[FrozenGraph, str] = weakref.WeakKeyDictionary()
_STORING_SECONDS = 60


@wire.travels
@immutable
class StoredStage:
    """A stage whose graph is stored apart, under the hash `model`. Sizes are as in `Need`.

    Only the stages where two models meet have steps of their own.
    """

    model: str
    backends: tuple[str, ...]
    keeps: tuple[str, ...]
    memory: int
    spare: int
    before: tuple[RowStep, ...] = ()
    after: tuple[RowStep, ...] = ()
    within: str = ""


@wire.travels_as("JobSpec", volatile="fleeting")
@immutable
class JobSpec:
    """All that a slot must know of a job.

    The client of a `streamed` job limits the rows in the pool, and can send them again. That lets
    its tensors be `volatile`: kept off the disk of a Redis that has one.
    """

    stages: tuple[StoredStage, ...]
    before: tuple[RowStep, ...]
    after: tuple[RowStep, ...]
    threads: int | None
    traced: bool
    streamed: bool
    volatile: bool
    splitter: Splitter | None = None


def pack_batch(batch: Batch) -> list[wire.Piece]:
    return wire.pack_pieces(
        [(batch.rows, dict(batch.failures), list(batch.columns)), *batch.columns.values()]
    )


def unpack_batch(pieces: Iterable[wire.Piece]) -> Batch:
    (rows, failures, names), *columns = wire.unpack_pieces(pieces)
    return Batch(rows, dict(zip(names, columns, strict=True)), failures)


def pack_graph(graph: FrozenGraph) -> list[wire.Piece]:
    """Each weight is a value of its own, so that neither side holds a second copy of them all."""
    head = replace(graph, constants={}), list(graph.constants)
    return wire.pack_pieces([head, *graph.constants.values()])


def unpack_graph(pieces: Iterable[wire.Piece]) -> FrozenGraph:
    head, *weights = wire.unpack_pieces(pieces)
    graph: FrozenGraph = head[0]
    return replace(graph, constants=dict(zip(head[1], weights, strict=True)))


def graph_hash(graph: FrozenGraph) -> str:
    if (model := _hashes.get(graph)) is None:
        digest = hashlib.sha256()
        for piece in pack_graph(graph):
            digest.update(piece)
        model = _hashes[graph] = digest.hexdigest()
    return model


def graph_pieces(link: Link, model: str, start: int) -> Iterator[list[bytes]]:
    """A few at a time, from the piece with the number `start`."""
    is_whole = False
    while not is_whole:
        stored = key(link, "model", model)
        some, count = link.exchange([("LRANGE", stored, start, start + 1), ("LLEN", stored)])
        start += len(some)
        is_whole = start >= count
        yield some


def wait_until_stored(link: Link) -> None:
    """Returns once Redis has synced to its disk all that it was sent, if it keeps a file at all."""

    def persistence() -> dict[str, str]:
        state = patiently(lambda: link.info("persistence"), 30)
        if state["aof_last_write_status"] != "ok" or time.monotonic() > deadline:
            raise PoolFull(f"The pool at {link.address} cannot write to its disk.")
        return state

    deadline = time.monotonic() + _STORING_SECONDS
    if (state := link.info("persistence"))["aof_enabled"] == "0":
        return
    # While its disk is busy with a sync, Redis answers first and writes up to 2 s later.
    size = state["aof_current_size"]
    while state["aof_buffer_length"] != "0" and state["aof_current_size"] == size:
        time.sleep(0.01)
        state = persistence()
    time.sleep(1.1)  # Redis starts a sync once a second.
    while persistence()["aof_pending_bio_fsync"] != "0":
        time.sleep(0.02)
