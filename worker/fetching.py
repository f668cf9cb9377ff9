"""Fetches models from Redis, over as many tasks as a slow link takes."""

import collections
import math
import time
from collections.abc import Iterable, Iterator

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger import slots
from edgepool.scheduler.ledger.store import graph_pieces
from edgepool.scheduler.planning.fleet import Slot

_REPORT_SECONDS = 1


class FetchPaused(Exception):
    """A model is still on its way. The task goes back to the ledger before it can time out."""


class ModelFetcher:
    """Keeps what has come of a model, so that the next task that needs it goes on from there."""

    def __init__(self, link: Link, slot: Slot) -> None:
        self.pause_at = math.inf
        self._link, self._slot = link, slot
        self._partial: dict[str, collections.deque[bytes]] = {}

    def pieces(self, model: str) -> Iterator[bytes]:
        held = self._partial.pop(model, collections.deque())
        while self._partial_bytes() > self._slot.memory:
            del self._partial[next(iter(self._partial))]
        self._partial[model] = held
        reported_at = started_at = time.monotonic()
        if held:
            reported_at = self._report(held)
        for some in graph_pieces(self._link, model, len(held)):
            held.extend(some)
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                reported_at = self._report(held)
            if time.monotonic() > self.pause_at:
                raise FetchPaused
        if reported_at > started_at:
            self._report(())
        del self._partial[model]
        while held:  # Each piece is freed as it is unpacked.
            yield held.popleft()

    def _report(self, held: Iterable[bytes]) -> float:
        slots.report_fetched(self._link, self._slot.id, sum(map(len, held)))
        return time.monotonic()

    def _partial_bytes(self) -> int:
        return sum(len(piece) for held in self._partial.values() for piece in held)
