"""Ties a slot's lease to the life of its Celery worker."""

import time
from collections.abc import Callable
from typing import Any

from celery import bootsteps
from celery.worker import state
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu.exceptions import OperationalError

from edgepool.worker.lease import Lease

WATCH_SECONDS = 0.1
_BEAT_SECONDS = 1.0
_RECONNECT_SECONDS = 0.5


class Heartbeat:
    """Calls `on_ready` when the slot can take tasks, and `on_over` when its lease is over."""

    def __init__(
        self, lease: Lease, on_ready: Callable[[], None], on_over: Callable[[], None]
    ) -> None:
        self.lease, self.on_ready, self._on_over = lease, on_ready, on_over
        self._due = 0.0

    def beat(self) -> None:
        self.lease.beat(working=bool(state.reserved_requests))
        self._due = time.monotonic() + _BEAT_SECONDS
        if self.lease.is_over:
            self._on_over()

    def watch(self, pool: Any) -> None:
        if state.reserved_requests:  # Celery itself looks for a dead child only every 5 s.
            pool.maintain_pool()
        if self.lease.draining or self.lease.is_over or time.monotonic() >= self._due:
            self.beat()


def bootstep_class(heartbeat: Heartbeat) -> type:
    class HeartbeatStep(bootsteps.StartStopStep):  # type: ignore[misc]
        """Beats in the consumer's event loop, so that a stuck loop loses its lease."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer = None

        def start(self, consumer: Any) -> None:
            heartbeat.beat()
            heartbeat.on_ready()
            watch = heartbeat.watch, (consumer.pool,)
            self.timer = consumer.timer.call_repeatedly(WATCH_SECONDS, *watch)

        def stop(self, consumer: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

    return HeartbeatStep


def consumer_class(heartbeat: Heartbeat) -> type:
    class PromptConsumer(Consumer):  # type: ignore[misc]
        def ensure_connected(self, connection: Any) -> Any:
            """Celery's own pauses grow to 30 s, during which a slot could not even be stopped."""
            while True:
                try:
                    return connection.ensure_connection(max_retries=0)
                except (OperationalError, *connection.channel_errors):
                    heartbeat.beat()
                    time.sleep(_RECONNECT_SECONDS)

    return PromptConsumer


def request_class(lease: Lease) -> type:
    class StageRequest(Request):  # type: ignore[misc]
        def __init__(self, message: Any, **options: Any) -> None:
            # Only the id and the time limit are heeded, so no message can name other work.
            headers = {name: message.headers.get(name) for name in ("id", "task", "timelimit")}
            empty = {"body": ((), {}, {}), "headers": headers, "decoded": True}
            super().__init__(message, **{**options, **empty})

        def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
            error = exc_info.exception
            lease.task_failed(self.id, getattr(error, "exc", error))
            super().on_failure(exc_info, *args, **kwargs)

    return StageRequest
