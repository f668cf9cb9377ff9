"""Cuts a launch into slices that end long before a board's kernel driver would reset the GPU.

Linux's Panfrost resets a job after 500 ms (JOB_TIMEOUT_MS), and Mesa may still report it as
complete. So a command's first run starts with a small slice, and sizes the rest by measured time.
Every job is watched all the same, since data or a falling clock can make a kernel slower.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

SLICE_SECONDS = 0.05
SUSPECT_SECONDS = 0.4
"""A job seen to run for this long may have been reset, since the watching starts after it does."""
_GROWTH = 16
_GROUPS_PER_UNIT = 4
"""A slice with fewer work-groups leaves compute units idle, and ends no sooner."""


class Pace(NamedTuple):
    """The work-groups in a slice, and the seconds that it takes."""

    groups: int
    seconds: float


@dataclass
class Command:
    """A kernel whose arguments are set, on `groups` work-groups of `group` work-items."""

    kernel: cl.Kernel
    groups: int
    group: int
    is_steady: bool
    pace: Pace | None = None

    def enqueue(self, queue: cl.CommandQueue, first: int, groups: int) -> cl.Event:
        offset = (first * self.group,) if first else None
        return cl.enqueue_nd_range_kernel(
            queue, self.kernel, (groups * self.group,), (self.group,), offset
        )


def measured_pace(groups: int, fewest: int, run: Callable[[int, int], float]) -> Pace:
    """Does every group once through `run(first, count)`, which returns its seconds."""
    done, count, rate = 0, fewest, 0.0
    while done < groups:
        count = min(count, groups - done)
        rate = max(rate, count / run(done, count))
        done += count
        count = max(fewest, min(count * _GROWTH, int(rate * SLICE_SECONDS)))
    count = min(groups, max(fewest, int(rate * SLICE_SECONDS)))
    return Pace(count, count / rate)


class Pacer:
    """Sends work in short jobs. A job is all that is enqueued between two flushes.

    `wait` blocks until an event is complete, and gives the seconds for which it was seen not to be.
    `overran` is told of a job that was too slow.
    """

    def __init__(
        self,
        units: int,
        wait: Callable[[cl.CommandQueue, cl.Event], float],
        overran: Callable[[float], None],
    ) -> None:
        self._fewest = units * _GROUPS_PER_UNIT
        self._wait = wait
        self._overran = overran
        self._jobs: deque[tuple[cl.CommandQueue, cl.Event]] = deque()
        self._unflushed_seconds = 0.0

    def enqueue(self, queue: cl.CommandQueue, commands: Sequence[Command]) -> list[cl.Event]:
        events = []
        for command in commands:
            if command.pace is None or not command.is_steady:
                events += self._measure(queue, command)
                continue
            groups, seconds = command.pace
            for first in range(0, command.groups, groups):
                if self._unflushed_seconds + seconds > SLICE_SECONDS:
                    self._end_job(queue)
                self._unflushed_seconds += seconds
                events.append(command.enqueue(queue, first, min(groups, command.groups - first)))
        self._end_job(queue)
        return events

    def finish(self) -> None:
        """Waits for each job in turn."""
        while self._jobs:
            if (seconds := self._wait(*self._jobs.popleft())) >= SUSPECT_SECONDS:
                self._overran(seconds)

    def _end_job(self, queue: cl.CommandQueue) -> None:
        self._jobs.append((queue, cl.enqueue_marker(queue)))
        queue.flush()
        self._unflushed_seconds = 0.0

    def _measure(self, queue: cl.CommandQueue, command: Command) -> list[cl.Event]:
        events = []

        def run(first: int, groups: int) -> float:
            start = time.perf_counter()
            events.append(command.enqueue(queue, first, groups))
            self._end_job(queue)
            self.finish()
            return time.perf_counter() - start

        self._end_job(queue)
        self.finish()
        command.pace = measured_pace(command.groups, self._fewest, run)
        return events
