"""One task: claim it, fetch its batch, compute, commit. Transfers overlap another's computing."""

import functools
import math
import threading
import time
from collections.abc import Callable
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
_KEPT_SPECS = 8
_unpacked_spec = functools.lru_cache(_KEPT_SPECS)(wire.unpack)
"""The jobs of a warm `Pipeline` all have the same one."""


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
        self._specs: LRUCache[str, tuple[bytes, JobSpec]] = LRUCache(_KEPT_SPECS)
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
        with self._specs_lock:
            opened, spec = self._specs.get(message.job, (None, None))
        terms = inbox.seconds_to_start(ticket), inbox.pace(message[:2]) or 0, spec is None
        claim = _once_reached(lambda: tasks.claim(link, self._slot, ticket, message, *terms))
        if claim is None:
            return
        if spec is None or opened != claim.opened:
            spec = self._spec(claim)
        pieces = claim.pieces or _once_reached(lambda: tasks.read_batch(link, claim))
        recorder, count, fetching = Recorder(), claim.task.count, time.perf_counter() - received
        with inbox.changing():
            inbox.is_busy_pool = claim.has_followers
            in_hand.seconds = inbox.expected_seconds(message[:2], count)
            in_hand.nbytes = sum(map(len, pieces))
            inbox.note_lead(fetching + link.round_trip)
        computed = self._computer.run(claim, spec, pieces, in_hand, recorder, received)
        with recorder.span("transfer", "send rows"), self._uploads:
            counted = self._commit(claim, spec, computed)
        name, seconds = f"stage {message.stage}", time.perf_counter() - received
        if counted and spec.traced:  # Tasks that overlap are shown on lines of their own.
            line = self._slot.worker, f"{self._slot.kind} ({lane + 1})" if lane else self._slot.kind
            details = {"job": claim.job, "task": message.batch, "rows": count}
            recorder.spans.insert(0, ("transfer", "fetch rows", received, fetching, {}))
            recorder.spans.append(("task", name, received, seconds, details))
            _once_reached(lambda: tasks.add_trace(link, claim.job, *line, recorder.spans))
        fate = "done" if counted else "ignored, as it is no longer this slot's"
        log.info("job %s %s: %d rows in %.3f s, %s", claim.job, name, count, seconds, fate)

    def _spec(self, claim: Claim) -> JobSpec:
        packed = claim.spec or _once_reached(lambda: tasks.read_spec(self._link, claim.job))
        spec: JobSpec = _unpacked_spec(packed)
        with self._specs_lock:
            self._specs[claim.job] = claim.opened, spec
        return spec

    def _commit(self, claim: Claim, spec: JobSpec, computed: Computed) -> bool:
        """A result that cannot pile up goes in even when Redis is full.

        Otherwise the inputs that fill Redis could never be freed.
        """
        batch, task = computed.batch, claim.task
        room = max(computed.input_bytes, claim.room * task.count)
        is_bounded = spec.streamed or task.stage > 0 or batch.nbytes <= room
        timing = computed.backends, computed.computing, computed.seconds
        outcome = Outcome(len(batch), batch.failures, *timing, spec.traced)
        terms = self._link, claim, outcome, pack_batch(batch), spec.volatile

        def commit() -> bool:
            try:
                return tasks.commit(*terms, self._inbox.is_idle)
            except PoolFull:
                if not is_bounded:
                    raise
            return tasks.commit(*terms, self._inbox.is_idle, urgent=True)

        return patiently(lambda: _once_reached(commit), self._patience, PoolFull)


def _once_reached(action: Callable[[], T]) -> T:
    """Waiting for Redis is outside the time limit, so it never counts against the rows."""
    return patiently(action, math.inf, Unreachable, warns=False)
