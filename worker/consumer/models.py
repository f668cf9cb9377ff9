"""A slot's models: fetched once by hash, mapped from the cache, and held within a budget."""

import collections
import functools
import gc
import hashlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.stored import store_graph, stored_graph
from edgepool.ops.rows.stage import Stage, StageRunner
from edgepool.ops.runtime.registry import DEVICE, Backends
from edgepool.ops.wire import WireError
from edgepool.scheduler.ledger.store import StoredStage, unpack_graph
from edgepool.scheduler.units import megabytes
from edgepool.worker.log import log

_MOST_HELD = 2048


@dataclass
class _Held:
    """`grown` has the bytes that packing added to each weight, which may total `spare`."""

    runner: StageRunner
    model: str
    memory: int
    spare: float = 0
    grown: dict[Hashable, int] = field(default_factory=dict)


class Models:
    """When the budget is spent, the stage that was used least recently goes."""

    def __init__(self, fetch: Callable[[str], Iterable[bytes]], memory: int) -> None:
        self._fetch, self._memory, self._used = fetch, memory, 0
        self._backends = functools.cache(functools.partial(Backends, may_grow=self._may_grow))
        self._held: collections.OrderedDict[Hashable, _Held] = collections.OrderedDict()

    def runner(
        self, stages: Sequence[StoredStage], index: int, names: tuple[str, ...], threads: int
    ) -> StageRunner:
        """The stages share what their weights leave of the budget, for Winograd's larger ones.

        The CPU's backend asks for that room layer by layer. A GPU's takes all or none.
        """
        stored, on_device = stages[index], names[0] == DEVICE
        left = self._memory - sum(stage.memory for stage in stages)
        spare = left * stored.spare / max(sum(stage.spare for stage in stages), 1)
        frugal = on_device and stored.spare > max(spare, 0)
        key = stored.model, names, threads, frugal
        if key not in self._held:
            memory = stored.memory + (stored.spare if on_device and not frugal else 0)
            self._make_room(memory, keeping=0)
            stage = Stage(self._graph(stored.model), stored.backends, stored.keeps)
            runner = StageRunner(stage, names, self._backends(threads, frugal))
            self._held[key] = _Held(runner, stored.model, memory)
            self._used += memory
        self._held.move_to_end(key)
        self._held[key].spare = spare
        return self._held[key].runner

    def _may_grow(self, weight: Hashable, nbytes: int) -> bool:
        """For the stage that is running, which is the one that was asked for last."""
        held = next(reversed(self._held.values()))
        if weight not in held.grown and sum(held.grown.values()) + nbytes <= held.spare:
            self._make_room(nbytes, keeping=1)
            held.grown[weight] = nbytes
            held.memory += nbytes
            self._used += nbytes
        return weight in held.grown

    def _make_room(self, needed: int, keeping: int) -> None:
        """Evicts before loading, so that the old and new weights are never held at once."""
        held = self._held
        while len(held) > keeping and (
            self._used + needed > self._memory or len(held) > _MOST_HELD
        ):
            _, oldest = held.popitem(last=False)
            self._used -= oldest.memory
            log.info("evicted model %.12s (%s)", oldest.model, megabytes(oldest.memory))
            del oldest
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
