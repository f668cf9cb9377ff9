"""A slot's models: fetched once by hash, kept on disk, and held in memory within a budget."""

import contextlib
import functools
import gc
import hashlib
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from edgepool.ops.cache import cache_folder
from edgepool.ops.files import atomic_write
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.stage import Stage, StageRunner
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.wire import PIECE_BYTES, WireError
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.store import StoredStage, graph_pieces, pack_graph, unpack_graph
from edgepool.scheduler.units import megabytes

log = logging.getLogger("edgepool")
_DISK_BYTES = 2**31
_MOST_HELD = 2048


class _Held(NamedTuple):
    runner: StageRunner
    model: str
    memory: int


class Models:
    """When the budget is spent, the stage that was used least recently goes."""

    def __init__(self, link: Link, memory: int, keeps_files: bool) -> None:
        self._link, self._memory, self._keeps_files = link, memory, keeps_files
        self._backends = functools.cache(Backends)
        self._held: LRUCache[tuple[object, ...], _Held] = LRUCache(math.inf, lambda h: h.memory)

    def runner(
        self, stored: StoredStage, names: tuple[str, ...], threads: int, frugal: bool
    ) -> StageRunner:
        """A `frugal` runner uses less memory and is slower: it packs no weights for Winograd."""
        key = stored.model, names, threads, frugal
        if key not in self._held:
            memory = stored.memory + (0 if frugal else stored.spare)
            self._make_room(memory)
            stage = Stage(self._graph(stored.model), stored.backends, stored.keeps)
            runner = StageRunner(stage, names, self._backends(threads, frugal))
            self._held[key] = _Held(runner, stored.model, memory)
        return self._held[key].runner

    def _make_room(self, needed: int) -> None:
        """The cache alone would evict only after the new weights were loaded beside the old."""
        held = self._held
        while held and (held.currsize + needed > self._memory or len(held) >= _MOST_HELD):
            model, memory = held.popitem()[1][1:]
            log.info("evicted model %.12s (%s)", model, megabytes(memory))
            gc.collect()

    def _graph(self, model: str) -> FrozenGraph:
        if not re.fullmatch(r"[0-9a-f]{64}", model):
            raise WireError(f"{model!r} is not the hash of a model")
        path = cache_folder() / "models" / model
        if self._keeps_files:
            with contextlib.suppress(OSError, WireError), path.open("rb") as file:
                graph = _verified(model, iter(lambda: file.read(PIECE_BYTES), b""))
                os.utime(path)
                return graph
        graph = _verified(model, graph_pieces(self._link, model))
        log.info("fetched model %.12s", model)
        if self._keeps_files:
            with contextlib.suppress(OSError):  # A full or read-only disk only costs a fetch.
                _save(graph, path)
        return graph


def _verified(model: str, pieces: Iterable[bytes]) -> FrozenGraph:
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for piece in pieces:
            digest.update(piece)
            yield piece
        if digest.hexdigest() != model:
            raise WireError(f"the model {model[:12]} does not match its hash")

    return unpack_graph(hashed())


def _save(graph: FrozenGraph, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, durable=False) as file:  # Its hash is checked when it is read.
        file.writelines(pack_graph(graph))
    files = [(entry.stat(), entry) for entry in path.parent.iterdir() if entry.is_file()]
    room = min(_DISK_BYTES, (shutil.disk_usage(path).free + sum(s.st_size for s, _ in files)) // 4)
    for stat, entry in sorted(files, key=lambda file: -file[0].st_mtime):
        room -= stat.st_size
        if room < 0:
            entry.unlink()
