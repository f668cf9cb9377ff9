"""One task: claim it, fetch its batch, compute, commit. Transfers overlap another's computing."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cachetools import LRUCache

from edgepool.ops import wire
from edgepool.ops.errors import Error
from edgepool.ops.runtime.trace import Recorder
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import Denied, JobGone, PoolFull, Unavailable, Unreachable
from edgepool.scheduler.ledger import jobs, tasks
from edgepool.scheduler.ledger.store import JobSpec, pack_batch
from edgepool.scheduler.ledger.tasks import Claim, Outcome
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.prefetch import InHand
from edgepool.scheduler.planning.turns import Message
from edgepool.worker.consumer.computing import Computed, Computer
from edgepool.worker.consumer.inbox import Inbox
from edgepool.worker.log import log
from edgepool.worker.progress import Reporter
from edgepool.worker.settings import WorkerSettings

T = TypeVar("T")
_TIMEOUT_SECONDS = 30
_UPLOADS_AT_ONCE = 8


class TaskRunner:
    """Several threads call `run` at once, each over a connection of its own."""

    def __init__(
        self,
        address: Address,
        slot: Slot,
        settings: WorkerSettings,
        inbox: Inbox,
        reporter: Reporter,
    ) -> None:
        self._link = Link(address, _TIMEOUT_SECONDS)
        self._slot, self._inbox, self._reporter = slot, inbox, reporter
        self._patience = settings.task_timeout / 3
        self._computer = Computer(self._link, slot, settings.task_timeout, inbox, reporter)
        self._uploads = threading.Semaphore(_UPLOADS_AT_ONCE)
        # A resumed run opens a new job under its old id, so each has its time of opening.
        self._specs: LRUCache[str, tuple[bytes, JobSpec]] = LRUCache(8)
        self._specs_lock = threading.Lock()

    def run(self, ticket: str, message: Message) -> None:
        """Whatever it leaves unfinished without blame, the slot's sender gives back."""
        if self._inbox.has(ticket):  # The same message has come twice.
            return
        with self._inbox.holding(ticket, message[:2]) as (in_hand, lane):
            try:
                self._run(ticket, message, in_hand, lane)
            except (JobGone, wire.WireError) as error:
                # The data of a task that nobody wants is deleted on purpose.
                if tasks.read_held(self._link, self._slot.id, ticket):
                    jobs.lose(self._link, message.job, f"Redis lost or damaged its data: {error}.")
                tasks.give_back(self._link, self._slot.id, ticket)
            except PoolFull as error:
                log.warning("a task failed: %s", error)
                tasks.report_full(self._link, message.job)
                raise
            except (Unavailable, Denied):
                raise
            except Exception as error:
                self._reporter.failed(ticket, error)
                raise Error(repr(error)) from None  # Celery would take a MemoryError for its own.

    def _run(self, ticket: str, message: Message, in_hand: InHand, lane: int) -> None:
        received, link, inbox = time.perf_counter(), self._link, self._inbox
        lead, paces = inbox.outlook(ticket)
        with self._specs_lock:
            opened, spec = self._specs.get(message.job, (None, None))
        # A trace is timed from the claim's reply, so a traced job's batch does not delay that.
        terms = lead, paces.get(message[:2], 0), spec is not None and not spec.traced
        claim = _once_reached(lambda: tasks.claim(link, self._slot, ticket, message, *terms))
        if claim is None:
            return
        recorder, count = Recorder(claim.now - time.perf_counter()), claim.task.count
        with inbox.changing():
            inbox.is_busy_pool = claim.has_followers
            in_hand.seconds = inbox.expected_seconds(message[:2], count)
        name = f"stage {message.stage}"
        with recorder.span("task", name, job=claim.job, task=message.batch, rows=count):
            with recorder.span("transfer", "fetch rows"):
                pieces, spec = self._fetch(claim, spec if opened == claim.opened else None)
            with inbox.changing():
                in_hand.nbytes = sum(map(len, pieces))
                inbox.note_lead(time.perf_counter() - received + link.round_trip)
            computed = self._computer.run(claim, spec, pieces, in_hand, recorder, received)
            with recorder.span("transfer", "send rows"), self._uploads:
                counted = self._commit(claim, spec, computed)
        if counted and spec.traced:  # Tasks that overlap are shown on lines of their own.
            line = self._slot.worker, f"{self._slot.kind} ({lane + 1})" if lane else self._slot.kind
            _once_reached(lambda: tasks.add_trace(link, claim.job, *line, recorder.spans))
        fate = "done" if counted else "ignored, as it is no longer this slot's"
        seconds = time.perf_counter() - received
        log.info("job %s %s: %d rows in %.3f s, %s", claim.job, name, count, seconds, fate)

    def _fetch(self, claim: Claim, spec: JobSpec | None) -> tuple[list[bytes], JobSpec]:
        if spec and claim.pieces:
            return claim.pieces, spec
        claim.pieces.clear()
        lacks_spec = spec is None
        pieces, packed = _once_reached(lambda: tasks.fetch(self._link, claim, lacks_spec))
        if spec is None:
            spec = wire.unpack(packed or b"")
            with self._specs_lock:
                self._specs[claim.job] = claim.opened, spec
        return pieces, spec

    def _commit(self, claim: Claim, spec: JobSpec, computed: Computed) -> bool:
        """A result that cannot pile up goes in even when Redis is full.

        Otherwise the inputs that fill Redis could never be freed.
        """
        batch, task = computed.batch, claim.task
        room = max(computed.input_bytes, claim.room * task.count)
        is_bounded = spec.streamed or task.stage > 0 or batch.nbytes <= room
        timing = computed.backends, computed.computing, computed.seconds
        outcome = Outcome(len(batch), batch.failures, *timing, spec.traced, is_idle=False)
        pieces = pack_batch(batch)

        def commit() -> bool:
            now = replace(outcome, is_idle=self._inbox.is_idle and not claim.has_followers)
            try:
                return tasks.commit(self._link, claim, now, pieces, spec.volatile)
            except PoolFull:
                if not is_bounded:
                    raise
            return tasks.commit(self._link, claim, now, pieces, spec.volatile, urgent=True)

        return patiently(lambda: _once_reached(commit), self._patience, PoolFull)


def _once_reached(action: Callable[[], T]) -> T:
    """Waiting for Redis is outside the time limit, so it never counts against the rows."""
    return patiently(action, math.inf, Unreachable, warns=False)
