"""Fetches a model from Redis, however long a slow link takes."""

import collections
import math
import time
from collections.abc import Iterator

from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.ledger.slots import report_fetched
from edgepool.scheduler.ledger.store import graph_pieces
from edgepool.worker.log import log

_REPORT_SECONDS = 1


def model_pieces(link: Link, slot: str, model: str) -> Iterator[bytes]:
    """After a broken connection it goes on from the piece at which it stopped."""
    held: collections.deque[bytes] = collections.deque()
    started_at = reported_at = time.monotonic()

    def fetch() -> None:
        nonlocal reported_at
        for some in graph_pieces(link, model, len(held)):
            held.extend(some)
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                if reported_at == started_at:
                    log.info("the model %.12s is still on the way", model)
                reported_at = time.monotonic()
                report_fetched(link, slot, sum(map(len, held)))
        if reported_at > started_at:
            report_fetched(link, slot, 0)

    patiently(fetch, math.inf, warns=False)
    while held:  # Each piece is freed as it is unpacked.
        yield held.popleft()
