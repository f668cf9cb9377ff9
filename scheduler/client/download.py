"""Reads a job's results from the pool, ahead of their use."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.trace import TraceFile
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.client.uplink import TRIP_BYTES, streams
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger import trips
from edgepool.scheduler.ledger.status import Status, read_status
from edgepool.scheduler.ledger.store import unpack_batch
from edgepool.scheduler.ledger.trips import Look, Result

T = TypeVar("T")
LOOK_SECONDS = 0.5
"""How often a client that waits for results looks at the job's state."""
_TRACE_SECONDS = 2
_MOST_LISTED = 256
_FIRST_BATCHES, _TRIP_BATCHES = 4, 64
_TRIPS_BETWEEN_LOOKS = 5
_MANY_DUE, _GATHERING_SECONDS = 12, 0.02
"""While more batches than this are due, listings are this far apart, so each brings several."""


class Download:
    """Lists results, fetches them and looks at the job, each in the background.

    With `consumes`, a batch may leave the pool once the next has been asked for.
    """

    def __init__(
        self,
        link: Link,
        job: str,
        trace: TraceFile | None,
        patience: float,
        background: Background,
        consumes: bool,
    ) -> None:
        self.link, self.job, self.background = link, job, background
        self._trace, self._patience, self._consumes = trace, patience, consumes
        self._cursor = b"0"
        self._listing: Future[list[Result]] | None = None
        self._listed_at = 0.0
        self._listed: collections.deque[Result] = collections.deque()
        self._fetching: dict[Future[list[list[bytes]]], list[Result]] = {}
        self._fetched: collections.deque[tuple[Result, list[bytes]]] = collections.deque()
        self._held = 0
        """The batches that have been listed and not yet handed on."""
        self._trip_batches, self._largest = _FIRST_BATCHES, 0
        self._saved: list[Result] = []
        self._looking: Future[Look] | None = None
        self._look_at = math.inf

    def look_in(self, seconds: float) -> None:
        """A small job ends before its first look, and so needs only one connection."""
        self._look_at = time.monotonic() + max(seconds, _TRIPS_BETWEEN_LOOKS * self.link.round_trip)

    def wait(
        self, due: Callable[[], float] = lambda: _MOST_LISTED, wake: Callable[[], bool] = bool
    ) -> None:
        """Until there is something for `news` or `arrived`, or `wake` says so.

        `due` counts the batches that may yet come. While all are listed, it asks for no more.
        """

        def should_list() -> bool:
            most = _MOST_LISTED if self._largest else 1  # A small job needs no second connection.
            is_wanted = self._listing is None and self._held < min(due(), most)
            return is_wanted and (due() <= _MANY_DUE or time.monotonic() >= gathered_at)

        def is_woken() -> bool:
            futures = self._listing, self._looking, *self._fetching
            return any(x and x.done() for x in futures) or should_list() or wake()

        gathered_at, now = self._listed_at + _GATHERING_SECONDS, time.monotonic()
        if should_list():
            listing, self._listed_at = (self._cursor, LOOK_SECONDS, self._take_saved()), now
            self._listing = self._start(trips.next_results, *listing)
        if now >= self._look_at:
            self._look_at, self._looking = math.inf, self._start_look()
        is_gathering = self._listing is None and now < gathered_at
        until = min(self._look_at, gathered_at if is_gathering else now + LOOK_SECONDS)
        self.background.wait_for(is_woken, until - now)

    def news(self) -> Look | None:
        if not (self._looking and self._looking.done()):
            return None
        looking, self._looking = self._looking, None
        return looking.result()

    def arrived(self) -> Iterator[Batch]:
        """The batches that have come, without a wait. The next are on their way meanwhile."""
        if self._listing and self._listing.done():
            listing, self._listing = self._listing, None
            self._note(listing.result())
        for trip in [x for x in self._fetching if x.done()]:
            for result, pieces in zip(self._fetching.pop(trip), trip.result(), strict=True):
                self._have(result, pieces)
            self._trip_batches = min(4 * self._trip_batches, _TRIP_BATCHES)
        while self._listed and len(self._fetching) < streams(self.link):
            fitting = max(TRIP_BYTES // max(self._largest, 1), 1)
            count = min(fitting, self._trip_batches, len(self._listed))
            group = [self._listed.popleft() for _ in range(count)]
            self._fetching[self._start(trips.read_blobs, [x.blob for x in group])] = group
        while self._fetched:
            result, pieces = self._fetched.popleft()
            yield unpack_batch(present(self.job, pieces))
            self._held -= 1
            self._save(result)

    def status(self) -> Status:
        return self.patiently(read_status, self.link, self.job)

    def await_traces(self) -> None:
        """Once every row is back: reads the traces that follow the last results."""
        deadline, is_due = time.monotonic() + _TRACE_SECONDS, bool(self._trace)
        while is_due and time.monotonic() < deadline:
            status = self.status()
            while found := self.patiently(
                trips.next_results, self.link, self.job, self._cursor, 0, ()
            ):
                self._note(found)
            if is_due := status.traces_due > 0 and status.ended_ago < _TRACE_SECONDS:
                time.sleep(0.005)

    def patiently(self, action: Callable[..., T], *arguments: Any) -> T:
        return patiently(lambda: action(*arguments), self._patience)

    def _start(self, trip: Callable[..., T], *arguments: Any, warns: bool = False) -> Future[T]:
        def send() -> T:
            return trip(self.link, self.job, *arguments)

        return self.background.start(lambda: self.background.patiently(send, self._patience, warns))

    def _start_look(self) -> Future[Look]:
        def look(*arguments: Any) -> Look:
            found = trips.look(*arguments)
            return found._replace(is_drained=False) if is_holding else found

        is_holding = self._held > 0
        saved = self._take_saved() if self._consumes else None
        return self._start(look, self._cursor, saved, warns=True)

    def _note(self, results: Sequence[Result]) -> None:
        for result in results:
            self._cursor = result.id
            self._held += bool(result.blob)
            if result.piece:
                self._have(result, [result.piece])
            elif result.blob:
                self._listed.append(result)
            else:
                if self._trace:
                    self._trace.write(*result.trace)
                self._save(result)

    def _have(self, result: Result, pieces: list[bytes]) -> None:
        self._largest = max(self._largest, sum(map(len, pieces)))
        self._fetched.append((result, pieces))

    def _save(self, result: Result) -> None:
        if self._consumes:
            self._saved.append(result)

    def _take_saved(self) -> list[Result]:
        saved, self._saved = self._saved, []
        return saved


def present(job: str, pieces: list[bytes]) -> list[bytes]:
    if not pieces:
        raise JobGone(f"Redis lost results of the job {job}. Submit it again.")
    return pieces


def mark_new(done: Array, batch: Batch) -> bool:
    """Marks a batch's rows as done, and says whether any was not.

    Redis, back from an older state, may hand out a batch or its halves a second time.
    """
    rows = row_numbers(batch)
    is_new = not done[rows].all()
    done[rows] = True
    return is_new


def row_numbers(batch: Batch) -> list[int]:
    return [*batch.rows.tolist(), *batch.failures]
