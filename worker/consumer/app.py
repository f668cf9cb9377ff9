"""A slot's Celery worker. Its threads each carry one task from its message to its commit."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Collection
from typing import Any

from celery import Celery, bootsteps, signals
from celery.exceptions import InvalidTaskError
from celery.worker.request import Request

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.ledger.queues import SEPARATOR, celery_name
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.prefetch import MOST_IN_HAND
from edgepool.scheduler.planning.turns import LEVELS, Message
from edgepool.worker.consumer.inbox import Inbox
from edgepool.worker.consumer.sender import TASK_NAME, Sender, celery_queue
from edgepool.worker.consumer.task import TaskRunner
from edgepool.worker.log import log
from edgepool.worker.progress import MOST_AT_ONCE, Reporter
from edgepool.worker.settings import SlotPlan

WAKE_NAME = "edgepool.wake"


def celery_app(address: Address, slot: str, events: bool = False) -> Celery:
    """Celery's own redelivery is off, since it trusts the board's clock and runs long tasks twice.
    Lost messages are sent again from the ledger."""
    app = Celery("edgepool", set_as_current=True, fixups=[])
    app.conf.update(
        # These two, unlike broker_url, do not yield to CELERY_BROKER_URL in the environment.
        broker_read_url=address.server_url,
        broker_write_url=address.server_url,
        broker_use_ssl=address.tls_options or None,
        broker_transport_options={
            "global_keyprefix": address.prefix,
            "ack_emulation": False,
            "priority_steps": list(range(LEVELS)),
            "sep": SEPARATOR,
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "health_check_interval": 2,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_queues=[celery_queue(slot)],
        task_default_queue=celery_name(slot),
        task_serializer="msgpack",
        accept_content=["msgpack"],
        task_acks_late=True,
        task_ignore_result=True,
        task_publish_retry_policy={"max_retries": 1},
        task_send_sent_event=events,
        worker_send_task_events=events,
        worker_enable_remote_control=False,
        worker_enable_prefetch_count_reduction=False,
        worker_detect_quorum_queues=False,
        worker_disable_rate_limits=True,
    )
    return app


def serve(app: Celery, address: Address, slot: Slot, plan: SlotPlan, reporter: Reporter) -> None:
    """Runs until the parent ends the process."""
    os.nice(plan.niceness)
    at_once = 1 if plan.device is None else min(2 + plan.threads // 4, MOST_AT_ONCE)
    link, inbox = Link(address), Inbox(slot.memory, at_once)
    runner = TaskRunner(address, slot, plan.worker, inbox, reporter)

    @app.task(name=TASK_NAME, bind=True, shared=False, Request=_request_class(inbox))  # type: ignore[untyped-decorator]
    def stage(task: Any, job: str, stage: int, batch: str, **route: str) -> None:
        runner.run(task.request.id, Message(job, stage, batch, **route))

    @app.task(name=WAKE_NAME, shared=False, Request=_request_class(None))  # type: ignore[untyped-decorator]
    def wake() -> None:
        """It ends Celery's wait for a message, after which Celery also listens to new queues."""

    app.set_default()  # The pool's threads look tasks up there.
    app.finalize()
    for name in set(app.tasks) - {TASK_NAME, WAKE_NAME}:
        app.tasks.unregister(name)

    subscriptions = Subscriptions(app, slot.id)
    sender = Sender(app, link, slot, inbox, subscriptions.change)
    app.steps["consumer"].add(_bootstep_class(link, inbox, subscriptions))
    signals.setup_logging.connect(lambda **_: None, weak=False)  # Celery then leaves the log alone.
    worker = app.WorkController(
        hostname=f"{plan.kind}@{slot.worker}",
        pool_cls="threads",
        concurrency=MOST_IN_HAND + 1,
        prefetch_multiplier=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=not plan.worker.events,
    )
    for loop in (lambda: inbox.watch(reporter.still_alive), sender.run):
        threading.Thread(target=_vital, args=[loop], daemon=True).start()
    worker.start()


def _vital(loop: Callable[[], object]) -> None:
    """Runs a loop without which the process is of no use. If that stops, so does the process."""
    try:
        loop()
    except Exception as error:
        log.warning("its process ends after %r", error)
    os._exit(1)


class Subscriptions:
    """Keeps Celery's consumer on the queues that the slot serves, across its reconnections."""

    def __init__(self, app: Celery, slot: str) -> None:
        self.consumer: Any = None
        self._app, self._own = app, celery_queue(slot)
        self._wanted: Collection[str] = ()
        self._current: set[str] = set()

    def change(self, queues: Collection[str]) -> None:
        """For any thread."""
        self._wanted = queues
        if consumer := self.consumer:
            consumer.call_soon(self._change_and_wake)

    def apply(self) -> bool:
        """For the consumer's thread. True if a queue was added."""
        before, self._current = self._current, set(self._wanted)
        for queue in before - self._current:
            self.consumer.cancel_task_queue(celery_name(queue))
        for queue in self._current - before:
            self._app.amqp.queues.add(celery_queue(queue))
            self.consumer.add_task_queue(celery_name(queue))
        return bool(self._current - before)

    def _change_and_wake(self) -> None:
        if self.consumer and self.apply():
            with contextlib.suppress(Exception):  # Then the wait ends within a second.
                self._app.send_task(WAKE_NAME, queue=self._own)


def _bootstep_class(link: Link, inbox: Inbox, subscriptions: Subscriptions) -> type:
    class SlotStep(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer: Any) -> None:
            """One message comes at a time. The inbox asks for the next by acknowledging it."""
            consumer.qos.decrement_eventually(consumer.qos.value - 1)
            subscriptions.consumer = consumer
            subscriptions.apply()

        def stop(self, consumer: Any) -> None:
            """Waits for Redis here, since Celery's own pauses between attempts grow to 30 s."""
            subscriptions.consumer = None
            inbox.expect(None, None)
            patiently(lambda: link.command("PING"), math.inf, warns=False)

    return SlotStep


def _request_class(inbox: Inbox | None) -> type:
    class PlainRequest(Request):  # type: ignore[misc]
        """Heeds only a message's id and plain arguments, so that none can name other work."""

        def __init__(self, message: Any, **options: Any) -> None:
            arguments, route = _checked(message.payload) if inbox else ((), {})
            headers = {name: str(message.headers.get(name)) for name in ("id", "task")}
            headers |= {"argsrepr": repr(arguments), "kwargsrepr": repr(route)}
            plain = {"body": (arguments, route, {}), "headers": headers, "decoded": True}
            super().__init__(message, **{**options, **plain})
            if inbox:
                inbox.expect(self.id, self.acknowledge)

    return PlainRequest


def _checked(payload: object) -> tuple[tuple[str, int, str], dict[str, str]]:
    match payload:
        case [[str(job), int(stage), str(batch)], {"queue": str(queue), "priority": str(rank)}, _]:
            return (job, stage, batch), {"queue": queue, "priority": rank}
    raise InvalidTaskError("The message does not name a job, a stage and a batch.")
