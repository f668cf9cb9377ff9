"""A pool's state as Prometheus metrics, read afresh for each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edgepool.dashboard.observer import Snapshot, snapshot
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import Denied, Unavailable

_OF_WORKERS = {
    "rate": ("worker_rows_per_second", "The rate of a worker's latest tasks."),
    "memory": ("worker_memory_budget_bytes", "A worker's budget for weights and tensors."),
    "free_memory": ("worker_free_memory_bytes", "The memory available on a worker's board."),
    "temperature": ("worker_temperature_celsius", "The hottest sensor of a worker's board."),
    "throttled": ("worker_throttled", "1 while a board's clock is held down."),
}


class PoolCollector(Collector):
    def __init__(self, link: Link) -> None:
        self._link = link

    def collect(self) -> Iterator[Metric]:
        try:
            pool = snapshot(self._link)
        except (Unavailable, Denied):
            pool = None
        yield GaugeMetricFamily("edgepool_up", "1 if the pool answers.", value=pool is not None)
        if pool is not None:
            yield from _metrics(pool)


def _metrics(pool: Snapshot) -> Iterator[Metric]:
    yield CounterMetricFamily("edgepool_rows", "Rows that were finished.", value=pool.rows_done)
    yield GaugeMetricFamily("edgepool_workers", "Live workers.", value=len(pool.workers))
    yield _gauge("queue_depth", "Tasks that wait for a slot.", "capability", pool.queues)
    yield _gauge("jobs", "Jobs in each state.", "state", Counter(job["state"] for job in pool.jobs))
    running = {job["job"]: job for job in pool.jobs if job["state"] == "running"}
    left = {id: job["total"] - job["rows"] for id, job in running.items()}
    yield _gauge("job_rows_left", "Rows that a running job has yet to finish.", "id", left)
    failed = {id: job["failed"] for id, job in running.items()}
    yield _gauge("job_rows_failed", "Rows of a running job that failed.", "id", failed)
    for field, (name, help) in _OF_WORKERS.items():
        values = {w["name"]: w[field] for w in pool.workers if w[field] is not None}
        yield _gauge(name, help, "worker", values)


def _gauge(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"edgepool_{name}", help, labels=[label])
    for labelled, value in values.items():
        gauge.add_metric([labelled], value)
    return gauge
