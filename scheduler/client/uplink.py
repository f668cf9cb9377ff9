"""Sends data to the pool over several connections at once, and has it take effect in order."""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.errors import PoolFull
from edgepool.scheduler.ledger.trips import Turn

TRIP_BYTES = 2**18
"""Small batches share a round trip, until they come to this."""
_FAR_SECONDS = 0.002
_NEAR_STREAMS, _FAR_STREAMS = 2, 8
_FULL_PAUSE_SECONDS = 0.25


def streams(link: Link) -> int:
    """How many transfers go side by side. On a long link, lost packets cap each TCP stream."""
    return _FAR_STREAMS if link.round_trip > _FAR_SECONDS else _NEAR_STREAMS


class Uplink:
    """With `patience`, a trip is repeated while Redis is away, and for as long as it is `full`."""

    def __init__(self, link: Link, background: Background, patience: float = 0) -> None:
        self.link, self.background, self._patience = link, background, patience
        self.streams = streams(link)
        self.is_far = self.streams == _FAR_STREAMS
        self.full: PoolFull | None = None
        self._trips: collections.deque[Future[None]] = collections.deque()

    def under_way(self) -> int:
        """Raises the error of a trip that has failed."""
        while self._trips and self._trips[0].done():
            self._trips.popleft().result()
        return len(self._trips)

    def send(self, trip: Callable[[Turn], None], is_last: bool = False) -> None:
        """Waits for a free stream. If the trip `is_last`, it also waits until all have run."""
        self.background.wait_for(lambda: self.under_way() < self.streams)
        turn = functools.partial(self._await, self._trips[-1]) if self._trips else None
        if not is_last:
            self._trips.append(self.background.start(lambda: self._deliver(trip, turn)))
            return
        try:
            self._deliver(trip, turn)
        except CancelledError:
            self.under_way()
            raise

    def _await(self, earlier: Future[None]) -> None:
        self.background.wait_for(earlier.done)
        if earlier.exception():
            raise CancelledError

    def _deliver(self, trip: Callable[[Turn], None], turn: Turn) -> None:
        while True:
            try:
                self.background.patiently(lambda: trip(turn), self._patience)
            except PoolFull as error:  # Collecting results makes room.
                if not self._patience:
                    raise
                self.full = error
                self.background.wait_for(lambda: False, _FULL_PAUSE_SECONDS)
            else:
                self.full = None
                return
