"""Computes a slot's tasks in the order in which their batches arrive."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import edgepool.worker.board.abilities  # noqa: F401  It imports every descriptor, for unpacking.
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.runtime.trace import Recorder
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.ledger.store import JobSpec, unpack_batch
from edgepool.scheduler.ledger.tasks import Claim
from edgepool.scheduler.planning.blame import Task
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.prefetch import InHand
from edgepool.worker.consumer.fetching import model_pieces
from edgepool.worker.consumer.inbox import Inbox
from edgepool.worker.consumer.models import Models
from edgepool.worker.progress import Reporter

_FIRST_TASK_TIMEOUTS = 5
"""A process's first task of a stage may have to compile kernels."""
_EXPECTED_TIMES = 10


class Computed(NamedTuple):
    """`computing` is the seconds in the stage, and `seconds` as in the ledger's `Outcome`."""

    batch: Batch
    input_bytes: int
    backends: str = ""
    computing: float = 0
    seconds: float | None = None


class Computer:
    """A GPU's slot runs a few tasks of one stage at once, so that some decode while one computes.

    A stage's first task runs alone, and so does one that has failed before, to settle its blame.
    """

    def __init__(
        self, link: Link, slot: Slot, timeout: float, inbox: Inbox, reporter: Reporter
    ) -> None:
        self._slot, self._timeout, self._inbox, self._reporter = slot, timeout, inbox, reporter
        self._models = Models(lambda model: model_pieces(link, slot.id, model), slot.memory)
        self._threads = ThreadPoolExecutor(inbox.at_once, "computing")
        self._entrance, self._left = threading.Lock(), threading.Condition()
        self._inside: list[object] = []
        self._ended_at = 0.0

    def run(
        self,
        claim: Claim,
        spec: JobSpec,
        pieces: list[bytes],
        in_hand: InHand,
        recorder: Recorder,
        received: float,
    ) -> Computed:
        """Blocks until the task has had its turn. It empties `pieces`, to free their memory."""
        task, stage = claim.task, (claim.job, claim.task.stage)

        def compute() -> Computed:
            pace = self._inbox.pace(stage)
            company = (stage, claim.opened) if pace is not None and not task.suspect else object()
            with self._entrance, self._left:
                self._left.wait_for(lambda: all(other == company for other in self._inside))
                self._inside.append(company)
            try:
                computed = self._compute(claim, spec, pieces, in_hand, recorder, pace)
            finally:
                with self._left:
                    self._inside.remove(company)
                    self._left.notify()
            return self._timed(computed, claim, in_hand, received, is_first=pace is None)

        return self._threads.submit(compute).result()

    def _compute(
        self,
        claim: Claim,
        spec: JobSpec,
        pieces: list[bytes],
        in_hand: InHand,
        recorder: Recorder,
        pace: float | None,
    ) -> Computed:
        rows, task = _rows(pieces, claim.task), claim.task
        if task.verdict or not len(rows):
            return Computed(rows.failing({0: task.verdict}) if task.verdict else rows, rows.nbytes)
        with recorder.span("transfer", "fetch model"):
            runner = self._runner(spec, task.stage)
        limit = _FIRST_TASK_TIMEOUTS * self._timeout
        if pace is not None:
            limit = self._timeout + _EXPECTED_TIMES * pace * task.count
        with self._inbox.changing():
            in_hand.started = start = time.monotonic()
        with self._reporter.computing(claim.ticket, limit):
            batch = runner.run(rows, recorder.workload if spec.traced else None)
        backends = ",".join(sorted(runner.executor.used))
        return Computed(batch, rows.nbytes, backends, time.monotonic() - start)

    def _timed(
        self, computed: Computed, claim: Claim, in_hand: InHand, received: float, is_first: bool
    ) -> Computed:
        """Leaves out of a task's times what it shared with the task before it."""
        with self._inbox.changing():
            in_hand.is_computed = True
            if not computed.computing:
                return computed
            now = time.perf_counter()
            computing = min(computed.computing, now - self._ended_at)
            seconds, self._ended_at = now - max(received, self._ended_at), now
            self._inbox.paces[claim.job, claim.task.stage] = computing / claim.task.count
            self._inbox.last_seconds = computing
        return computed._replace(computing=computing, seconds=None if is_first else seconds)

    def _runner(self, spec: JobSpec, index: int) -> StageRunner:
        stored = spec.stages[index]
        names = tuple(name for name in stored.backends if name in self._slot.speeds)
        threads = min(self._slot.threads, spec.threads or self._slot.threads)
        with self._left:
            runner = self._models.runner(spec.stages, index, names, threads)
        # Jobs that differ only in their row steps share one executor.
        runner.stage = replace(
            runner.stage,
            keeps=stored.keeps,
            splitter=spec.splitter if index == 0 else None,
            before=spec.before if index == 0 else stored.before,
            after=spec.after if index == len(spec.stages) - 1 else stored.after,
            within=stored.within,
        )
        return runner


def _rows(pieces: list[bytes], task: Task) -> Batch:
    batch = unpack_batch(pieces)
    pieces.clear()
    if task.count == len(batch):
        return batch
    part = batch.part(task.first, task.first + task.count)
    return replace(part, failures=batch.failures) if task.first == 0 else part
