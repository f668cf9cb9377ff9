"""The Celery worker of one slot: a parent that consumes and keeps the lease, and one child."""

import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps, signals
from celery.app.trace import setup_worker_optimizations
from celery.worker import state
from celery.worker.request import Request
from kombu import Queue

from edgepool.ops.errors import Error
from edgepool.scheduler.address import Address
from edgepool.worker.lease import Lease
from edgepool.worker.task import TaskRunner

TASK_NAME = "edgepool.stage"
_BEAT_SECONDS = 1.0
_WATCH_SECONDS = 0.1


def celery_app(address: Address, slot: str) -> Celery:
    """The ledger sends again what is lost, so Celery's own redelivery is off: it trusts the
    board's clock, and runs long tasks twice."""
    app = Celery("edgepool", set_as_current=True, fixups=[])
    app.conf.update(
        # These two, unlike broker_url, do not yield to CELERY_BROKER_URL in the environment.
        broker_read_url=address.server_url,
        broker_write_url=address.server_url,
        broker_use_ssl=address.tls_options or None,
        broker_transport_options={
            "global_keyprefix": address.prefix,
            "ack_emulation": False,
            "priority_steps": [0],
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "health_check_interval": 2,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_queues=[Queue(f"queue:{slot}", no_declare=True)],
        task_default_queue=f"queue:{slot}",
        task_ignore_result=True,
        accept_content=["msgpack"],
        worker_enable_remote_control=False,
        worker_enable_prefetch_count_reduction=False,
        worker_detect_quorum_queues=False,
        worker_disable_rate_limits=True,
        worker_lost_wait=_WATCH_SECONDS / 2,
        worker_proc_alive_timeout=60,
    )
    return app


def serve(
    app: Celery,
    lease: Lease,
    make_runner: Callable[[], TaskRunner],
    on_ready: Callable[[], None],
    on_over: Callable[[], None],
) -> None:
    """Runs until `on_over`, which is called when the lease is over, ends the process.

    The child is forked, which is quick and shares memory. That is safe because this process has
    no threads and never opens a backend.
    """
    runner = functools.cache(make_runner)

    @app.task(name=TASK_NAME, bind=True, shared=False, Request=_request_class(lease))  # type: ignore[untyped-decorator]
    def stage(task: Any) -> None:
        try:
            runner().run(task.request.id)
        except Error:
            raise
        except Exception as error:  # Celery would stop the whole worker for a MemoryError.
            raise Error(f"it raised {error!r}") from None

    signals.setup_logging.connect(lambda **_: None, weak=False)  # Celery then leaves the log alone.
    # Celery would make a folder for files that it unlinks at once, and a kill would leave that.
    multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()  # type: ignore[attr-defined]
    app.finalize()
    for name in set(app.tasks) - {TASK_NAME}:
        app.tasks.unregister(name)
    app.steps["consumer"].add(_heartbeat_step(lease, on_ready, on_over))
    setup_worker_optimizations(app)
    app.WorkController(
        pool_cls="prefork",
        concurrency=1,
        prefetch_multiplier=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()


def _request_class(lease: Lease) -> type:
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


def _heartbeat_step(
    lease: Lease, on_ready: Callable[[], None], on_over: Callable[[], None]
) -> type:
    class Heartbeat(bootsteps.StartStopStep):  # type: ignore[misc]
        """It beats in the consumer's event loop, so a slot that cannot consume has no lease."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer = None
        due = 0.0

        def start(self, consumer: Any) -> None:
            self.watch(consumer)
            on_ready()
            self.timer = consumer.timer.call_repeatedly(_WATCH_SECONDS, self.watch, (consumer,))

        def stop(self, consumer: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

        def watch(self, consumer: Any) -> None:
            if state.reserved_requests:  # Left alone, Celery takes 5 s to report a crash.
                consumer.pool.maintain_pool()
            if lease.draining or time.monotonic() >= self.due:
                lease.beat(working=bool(state.reserved_requests))
                self.due = time.monotonic() + _BEAT_SECONDS
            if lease.is_over:
                on_over()

    return Heartbeat
