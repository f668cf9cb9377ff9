"""Keeps the queues that a slot serves filled. Every slot does this, so the pool needs no daemon."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NoReturn

from celery import Celery
from kombu import Queue

from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import POOL_FAULTS
from edgepool.scheduler.ledger import queues, tasks
from edgepool.scheduler.ledger.queues import View, celery_name
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.planning import turns
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.stragglers import straggler
from edgepool.scheduler.planning.turns import Message, QueueState
from edgepool.worker.consumer.inbox import Inbox

TASK_NAME = "edgepool.stage"
_ROUND_SECONDS = 1
_RETRY_SECONDS = 0.2
_SMOOTHING = 0.2
_KEPT_QUEUES = 64


@functools.lru_cache(_KEPT_QUEUES)
def celery_queue(queue: str) -> Queue:
    """It is never declared: that would be a write, which a full Redis refuses."""
    return Queue(celery_name(queue), no_declare=True)


class Sender:
    """It looks at a queue when its bell is rung, and at all of its queues once a second."""

    def __init__(
        self,
        app: Celery,
        link: Link,
        slot: Slot,
        inbox: Inbox,
        on_subscribed: Callable[[Collection[str]], None],
    ) -> None:
        self._app, self._link, self._slot, self._inbox = app, link, slot, inbox
        self._on_subscribed = on_subscribed
        self._queues: list[str] = []
        self._seen: tuple[bytes | None, bytes | None] | None = None
        self._round_at = self._round_trip = 0.0
        self._last_rung = slot.id

    def run(self) -> NoReturn:
        while True:
            try:
                self.look_after(*self._wait())
            except POOL_FAULTS:  # The slot's parent process reports these.
                time.sleep(_RETRY_SECONDS)

    def _wait(self) -> tuple[str | None, View | None]:
        own, left = self._slot.id, self._round_at - time.monotonic()
        if left <= 0:
            return None, None
        bells = [own, *self._queues]
        rung, view = queues.wait_for_bell(self._link, own, bells, left, self._last_rung)
        if rung in self._queues:
            self._last_rung = rung
        return rung, view

    def look_after(self, rung: str | None, view: View | None = None) -> None:
        """Tops up the queue whose bell was rung. With none, or the slot's own, it does a round."""
        own = self._slot.id
        is_round = rung in (None, own)
        if is_round or not view:
            wanted = [own, *self._queues] if is_round else [str(rung)]
            with self._timing():
                view = queues.look(self._link, own, wanted)
        if (view.revision, view.joined) != self._seen and self._subscribe(view):
            self._round_at = 0
            return
        for queue in view.queues if view.joined else ():
            self._top_up(queue, view)
        if is_round:
            self._round_at = time.monotonic() + _ROUND_SECONDS
            self._give_back_strays(view)
            if view.joined and self._inbox.is_idle:
                self._copy_a_straggler(view)

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        """Times a round trip. A link that is full of batches answers later than an idle one."""
        start = time.perf_counter()
        yield
        self._round_trip += _SMOOTHING * (time.perf_counter() - start - self._round_trip)

    def _subscribe(self, view: View) -> bool:
        """True if the slot's queues have changed."""
        fleet = functools.cache(lambda: read_fleet(self._link).open)
        known = queues.read_capabilities(self._link) if view.joined else []
        served = sorted(each.queue for each in known if each.is_served_by(self._slot, fleet))
        is_changed = served != self._queues
        if is_changed or not self._seen or view.joined != self._seen[1]:
            queues.subscribe(self._link, self._slot.id, served, self._queues)
            self._on_subscribed(served)
        self._queues, self._seen = served, (view.revision, view.joined)
        return is_changed

    def _top_up(self, queue: QueueState, view: View) -> None:
        first_level = functools.cache(lambda: queues.first_level(self._link, queue.name))
        if lost := turns.lost_messages(queue, view.now, view.priorities, first_level):
            queues.mark_sent_again(self._link, lost, view.now)
        share = turns.window_share(self._round_trip, self._inbox.last_seconds)
        taken = []
        if chosen := turns.next_turns(queue, share):
            with self._timing():
                taken = queues.take(self._link, queue, turns.window(queue, share), chosen)
        for message in (*lost, *taken):
            self._send(message, view.priorities)

    def _send(self, message: Message, priorities: Sequence[int]) -> None:
        """A message that cannot be sent counts as lost, and is sent again later.

        A full Redis takes none, although finished tasks are what frees its memory. So an idle slot
        then runs the task without one.
        """
        arguments, route = message[:3], {"queue": message.queue, "priority": message.priority}
        try:
            self._app.send_task(
                TASK_NAME,
                arguments,
                route,
                queue=celery_queue(message.queue or self._slot.id),
                priority=turns.level(int(message.priority), priorities),
                declare=[],
                ignore_result=True,
                argsrepr=repr(arguments),
                kwargsrepr=repr(route),
            )
        except Exception:  # Celery passes on the errors of kombu and of redis-py alike.
            if self._inbox.is_idle:
                self._app.tasks[TASK_NAME].apply(arguments, route)

    def _give_back_strays(self, view: View) -> None:
        """The ledger may list a task that is not in hand, if Redis or this process restarted."""
        for ticket in view.tickets:
            if not self._inbox.has(ticket):
                tasks.give_back(self._link, self._slot.id, ticket)

    def _copy_a_straggler(self, view: View) -> None:
        inbox = self._inbox
        if not inbox.paces or any(queue.heads or queue.oldest for queue in view.queues):
            return
        running = queues.read_running(self._link, self._queues)
        if task := straggler(running, inbox.pace, inbox.seconds_to_start(), view.now):
            self._send(Message(task.job, task.stage, task.batch), ())
