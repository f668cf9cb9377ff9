"""Looks at a pool, and remembers its throughput."""

import collections
import contextlib
import threading
import time
from typing import Any

from edgepool.ops.immutable import immutable
from edgepool.ops.runtime.registry import NAMES
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client import reports
from edgepool.scheduler.errors import POOL_FAULTS
from edgepool.scheduler.ledger.overview import read_overview
from edgepool.scheduler.ledger.status import read_statuses

HISTORY_SECONDS = 600
_SAMPLE_SECONDS = 2


@immutable
class Snapshot:
    """`queues` has the tasks that wait for each capability, and `rate` the rows a second."""

    workers: list[dict[str, Any]]
    absences: list[dict[str, Any]]
    jobs: list[dict[str, Any]]
    queues: dict[str, int]
    refused: dict[str, str]
    rows_done: int
    rate: float


def snapshot(link: Link) -> Snapshot:
    overview = read_overview(link)
    jobs = [reports.job_report(status, overview) for status in read_statuses(link)]
    queues = collections.Counter({"|".join(NAMES): 0})
    for stage in (stage for job in jobs for stage in job["stages"]):
        queues[stage["capability"]] += stage["queued"]
    return Snapshot(
        reports.worker_reports(overview),
        reports.absence_reports(overview),
        reports.at_work_first(jobs),
        dict(queues),
        dict(overview.fleet.refused),
        overview.fleet.rows_done,
        reports.pool_rate(overview),
    )


class History:
    """Samples the pool's rate."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._samples: collections.deque[tuple[float, float]]
        self._samples = collections.deque(maxlen=HISTORY_SECONDS // _SAMPLE_SECONDS)

    def sample_until(self, stop: threading.Event) -> None:
        while True:
            with contextlib.suppress(*POOL_FAULTS):  # The page itself says what is wrong.
                rate = reports.pool_rate(read_overview(self._link))
                self._samples.append((time.monotonic(), rate))
            if stop.wait(_SAMPLE_SECONDS):
                return

    def rates(self) -> list[tuple[float, float]]:
        """How many seconds ago, and the rows a second then. Oldest first."""
        samples, now = self._samples.copy(), time.monotonic()
        return [(now - then, rate) for then, rate in samples if now - then <= HISTORY_SECONDS]
