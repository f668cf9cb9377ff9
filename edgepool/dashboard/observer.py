"""Looks at a pool, and remembers its throughput."""

import collections
import contextlib
import itertools
import threading
from dataclasses import dataclass
from typing import Any

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.reports import job_report, worker_reports
from edgepool.scheduler.errors import Denied, Unavailable
from edgepool.scheduler.ledger.status import read_fleet, read_statuses

HISTORY_SECONDS = 600
_SAMPLE_SECONDS = 2


@dataclass(frozen=True)
class Snapshot:
    """`queues` has the tasks that wait for each capability."""

    workers: list[dict[str, Any]]
    jobs: list[dict[str, Any]]
    queues: dict[str, int]
    refused: dict[str, str]
    rows_done: int


def snapshot(link: Link) -> Snapshot:
    fleet = read_fleet(link)
    jobs = [job_report(status, fleet) for status in read_statuses(link)]
    queues: collections.Counter[str] = collections.Counter()
    for stage in (stage for job in jobs if job["state"] == "running" for stage in job["stages"]):
        queues[stage["capability"]] += stage["queued"]
    return Snapshot(worker_reports(fleet), jobs, dict(queues), dict(fleet.refused), fleet.rows_done)


class History:
    """Samples the pool's count of finished rows, on Redis's clock."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._samples: collections.deque[tuple[float, int]]
        self._samples = collections.deque(maxlen=HISTORY_SECONDS // _SAMPLE_SECONDS + 1)

    def sample_until(self, stop: threading.Event) -> None:
        while True:
            with contextlib.suppress(Unavailable, Denied):  # The page itself says what is wrong.
                fleet = read_fleet(self._link)
                self._samples.append((fleet.now, fleet.rows_done))
            if stop.wait(_SAMPLE_SECONDS):
                return

    def rates(self) -> list[tuple[float, float]]:
        """How many seconds ago, and the rows a second then. Oldest first."""
        samples = self._samples.copy()
        return [
            (samples[-1][0] - end, max(after - before, 0) / (end - start))
            for (start, before), (end, after) in itertools.pairwise(samples)
            if start < end and 0 <= samples[-1][0] - end <= HISTORY_SECONDS
        ]
