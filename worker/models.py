"""A slot's models: fetched once by hash, mapped from the cache, and held within a budget."""

import functools
import gc
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.stored import store_graph, stored_graph
from edgepool.ops.rows.stage import Stage, StageRunner
from edgepool.ops.runtime.registry import Backends
from edgepool.ops.wire import WireError
from edgepool.scheduler.ledger.store import StoredStage, unpack_graph
from edgepool.scheduler.units import megabytes
from edgepool.worker.log import log

_MOST_HELD = 2048


class _Held(NamedTuple):
    runner: StageRunner
    model: str
    memory: int


class Models:
    """When the budget is spent, the stage that was used least recently goes."""

    def __init__(self, fetch: Callable[[str], Iterable[bytes]], memory: int) -> None:
        self._fetch, self._memory = fetch, memory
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
        """Evicts before loading. `LRUCache` alone would hold the old and new weights at once."""
        held = self._held
        while held and (held.currsize + needed > self._memory or len(held) >= _MOST_HELD):
            model, memory = held.popitem()[1][1:]
            log.info("evicted model %.12s (%s)", model, megabytes(memory))
            gc.collect()

    def _graph(self, model: str) -> FrozenGraph:
        if not re.fullmatch(r"[0-9a-f]{64}", model):
            raise WireError(f"{model!r} is not the hash of a model")
        key = f"stage {model}".encode()
        if graph := stored_graph(key):
            return graph
        graph = _verified(model, self._fetch(model))
        log.info("fetched model %.12s", model)
        return store_graph(key, graph)


def _verified(model: str, pieces: Iterable[bytes]) -> FrozenGraph:
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for piece in pieces:
            digest.update(piece)
            yield piece
        if digest.hexdigest() != model:
            raise WireError(f"the model {model[:12]} does not match its hash")

    return unpack_graph(hashed())
