"""The Celery worker of one slot: a parent that consumes and keeps the lease, and one child."""

import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

from celery import Celery, signals
from celery.app.trace import setup_worker_optimizations
from kombu import Queue

from edgepool.ops.errors import Error
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.errors import OutOfMemory
from edgepool.scheduler.ledger.slots import TASK_NAME, queue_name
from edgepool.worker.heartbeat import (
    WATCH_SECONDS,
    Heartbeat,
    bootstep_class,
    consumer_class,
    request_class,
)
from edgepool.worker.task import TaskRunner


def celery_app(address: Address, slot: str) -> Celery:
    """Celery's own redelivery is off, since it trusts the board's clock and runs long tasks twice.
    The ledger sends lost tasks again."""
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
        broker_channel_error_retry=True,
        task_queues=[Queue(queue_name(slot), no_declare=True)],
        task_default_queue=queue_name(slot),
        task_ignore_result=True,
        accept_content=["msgpack"],
        worker_enable_remote_control=False,
        worker_enable_prefetch_count_reduction=False,
        worker_detect_quorum_queues=False,
        worker_disable_rate_limits=True,
        worker_lost_wait=WATCH_SECONDS / 2,
        worker_proc_alive_timeout=60,
    )
    return app


def serve(app: Celery, heartbeat: Heartbeat, make_runner: Callable[[], TaskRunner]) -> None:
    """Runs until the heartbeat ends the process.

    The child is forked, which is quick and shares memory. That is safe because this process has
    no threads and never opens a backend.
    """
    runner = functools.cache(make_runner)

    @app.task(name=TASK_NAME, bind=True, shared=False, Request=request_class(heartbeat.lease))  # type: ignore[untyped-decorator]
    def stage(task: Any) -> None:
        try:
            runner().run(task.request.id)
        except Error:
            raise
        except MemoryError as error:  # Celery would stop the whole worker for it.
            raise OutOfMemory(f"it ran out of memory: {error!r}") from None
        except Exception as error:
            raise Error(f"it raised {error!r}") from None

    signals.setup_logging.connect(lambda **_: None, weak=False)  # Celery then leaves the log alone.
    # Celery would make a folder for files that it unlinks at once, and a kill would leave that.
    multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()  # type: ignore[attr-defined]
    app.finalize()
    for name in set(app.tasks) - {TASK_NAME}:
        app.tasks.unregister(name)
    app.steps["consumer"].add(bootstep_class(heartbeat))
    setup_worker_optimizations(app)
    app.WorkController(
        consumer_cls=consumer_class(heartbeat),
        pool_cls="prefork",
        concurrency=1,
        prefetch_multiplier=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
