"""The tasks that a slot has in hand, and the moment at which it takes another."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from cachetools import LRUCache

from edgepool.scheduler.planning.prefetch import InHand, backlog, guessed_seconds, seconds_to_next

_TICK_SECONDS = 1
_SHARE_FOR_BATCHES = 0.25
_SMOOTHING = 0.3


class Inbox:
    """Whoever changes a task in hand does so inside `changing`.

    `paces` has the seconds a row by job and stage, `last_seconds` how long the last task computed,
    and `lead` how long a batch takes to come. While `is_busy_pool`, more tasks wait than slots.
    """

    def __init__(self, memory: int, at_once: int) -> None:
        self.at_once = at_once
        self.paces: LRUCache[tuple[str, int], float] = LRUCache(64)
        self.last_seconds, self.lead, self.is_busy_pool = math.inf, 0.0, False
        self._room = _SHARE_FOR_BATCHES * memory
        self._tasks: dict[str, InHand] = {}
        self._lanes: set[int] = set()
        self._changed = threading.Condition()
        self._newest: str | None = None
        self._acknowledge: Callable[[], None] | None = None
        self._wake_at = 0.0

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._changed:
            yield
            if time.monotonic() + self._ask_if_due() < self._wake_at:
                self._changed.notify()

    def expect(self, ticket: str | None, acknowledge: Callable[[], None] | None) -> None:
        """A message has come. Celery fetches no other until this one is acknowledged."""
        with self._changed:
            self._newest, self._acknowledge = ticket, acknowledge

    @contextlib.contextmanager
    def holding(self, ticket: str, stage: tuple[str, int]) -> Iterator[tuple[InHand, int]]:
        """Gives the task, and the lowest number that no other task in hand has."""
        with self.changing():
            task = self._tasks[ticket] = InHand(self.expected_seconds(stage))
            self._lanes.add(lane := next(n for n in itertools.count() if n not in self._lanes))
        try:
            yield task, lane
        finally:
            with self.changing():
                self._tasks.pop(ticket, None)
                self._lanes.remove(lane)
                if ticket == self._newest:  # Celery acknowledges a task that has returned.
                    self.expect(None, None)

    def expected_seconds(self, stage: tuple[str, int], rows: int | None = None) -> float:
        with self._changed:
            if (pace := self.paces.get(stage)) is None:
                return guessed_seconds(self.last_seconds, self.lead, self.is_busy_pool)
            return self.last_seconds if rows is None else pace * rows

    def note_lead(self, seconds: float) -> None:
        self.lead += _SMOOTHING * (seconds - self.lead)

    def pace(self, stage: tuple[str, int]) -> float | None:
        with self._changed:
            return self.paces.get(stage)

    def seconds_to_start(self, ticket: str | None = None) -> float:
        """For a task that comes behind all those in hand but `ticket`."""
        with self._changed:
            others = [task for key, task in self._tasks.items() if key != ticket]
            known = [task for task in others if math.isfinite(task.seconds)]
            return max(backlog(known, time.monotonic()), self.lead)

    def has(self, ticket: str) -> bool:
        return ticket in self._tasks

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return all(task.is_computed for task in self._tasks.values())

    def watch(self, tick: Callable[[], None]) -> NoReturn:
        """Asks for a message that falls due between two changes. Calls `tick` each second."""
        with self._changed:
            while True:
                tick()
                seconds = min(self._ask_if_due(), _TICK_SECONDS)
                self._wake_at = time.monotonic() + seconds
                self._changed.wait(seconds)

    def _ask_if_due(self) -> float:
        """Gives the seconds until it is to be called again."""
        if not self._acknowledge or self._newest not in self._tasks:
            return math.inf
        state = self._tasks.values(), time.monotonic(), self.lead, self._room, self.at_once
        if (wait := seconds_to_next(*state)) > 0:
            return wait
        self._acknowledge()
        self.expect(None, None)
        return math.inf
