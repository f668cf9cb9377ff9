"""A pool's state as Prometheus metrics, read afresh for each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgepool.dashboard.observer import Snapshot, snapshot
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import POOL_FAULTS

_OF_WORKERS = {
    "rate": ("worker_rows_per_second", "The rate of a worker's latest tasks."),
    "memory": ("worker_memory_budget_bytes", "A worker's budget for weights and tensors."),
    "free_memory": ("worker_free_memory_bytes", "The memory available on a worker's board."),
    "temperature": ("worker_temperature_celsius", "The hottest sensor of a worker's board."),
    "throttled": ("worker_throttled", "1 while a board's clock is held down."),
}
_STATES = "running", "done", "failed", "cancelled"


class PoolCollector(Collector):
    def __init__(self, link: Link) -> None:
        self._link = link

    def collect(self) -> Iterator[Metric]:
        try:
            pool = snapshot(self._link)
        except POOL_FAULTS:
            pool = None
        yield GaugeMetricFamily("edgepool_up", "1 if the pool answers.", value=pool is not None)
        if pool is not None:
            yield from _metrics(pool)


def _metrics(pool: Snapshot) -> Iterator[Metric]:
    yield CounterMetricFamily("edgepool_rows", "Rows that were finished.", value=pool.rows_done)
    yield GaugeMetricFamily("edgepool_workers", "Live workers.", value=len(pool.workers))
    yield GaugeMetricFamily("edgepool_rows_per_second", "The recent rate.", value=pool.rate)
    yield _gauge("queue_depth", "Tasks that wait for a slot.", "capability", pool.queues)
    yield from _of_jobs(pool)
    yield from _of_workers(pool)


def _of_jobs(pool: Snapshot) -> Iterator[Metric]:
    states = Counter(job["state"] for job in pool.jobs)
    yield _gauge("jobs", "Jobs in each state.", "state", {x: states[x] for x in _STATES})
    running = {job["job"]: job for job in pool.jobs if job["state"] == "running"}
    left = {id: job["total"] - job["rows"] - job["resumed"] for id, job in running.items()}
    yield _gauge("job_rows_left", "Rows that a running job has yet to finish.", "id", left)
    failed = {id: job["failed"] for id, job in running.items()}
    yield _gauge("job_rows_failed", "Rows of a running job that failed.", "id", failed)
    rates = {id: job["rate"] for id, job in running.items()}
    yield _gauge("job_rows_per_second", "The recent rate of a running job.", "id", rates)


def _of_workers(pool: Snapshot) -> Iterator[Metric]:
    for field, (name, help) in _OF_WORKERS.items():
        values = {w["name"]: w[field] for w in pool.workers if w[field] is not None}
        yield _gauge(name, help, "worker", values)
    shares = {
        (worker["name"], use): share
        for worker in pool.workers
        for use, share in (worker["shares"] or {}).items()
    }
    yield _gauge("worker_time_ratio", "How a worker spent its recent time.", "worker use", shares)
    absent = Counter(absence["state"] for absence in pool.absences)
    counts = {state: absent[state] for state in ("lost", "taken out")}
    yield _gauge("slots_absent", "Slots that left without being drained.", "state", counts)
    since = {(x["name"], x["slot"], x["state"], x["reason"]): x["since"] for x in pool.absences}
    help = "When a slot was lost or taken out, in Unix time."
    yield _gauge("worker_absent_since_seconds", help, "worker slot state reason", since)


def _gauge(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    """`labels` is separated by spaces. If there are several, each key of `values` is a tuple."""
    gauge = GaugeMetricFamily(f"edgepool_{name}", help, labels=labels.split())
    for labelled, value in values.items():
        gauge.add_metric(labelled if isinstance(labelled, tuple) else [labelled], value)
    return gauge
