"""One task, in the process that runs kernels: claim it, fetch its batch, run it, commit."""

import functools
import time
from dataclasses import replace

import edgepool.worker.board.abilities  # noqa: F401  It imports every descriptor, for unpacking.
from edgepool.ops import wire
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.runtime.trace import Recorder
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import JobGone, PoolFull
from edgepool.scheduler.ledger import slots
from edgepool.scheduler.ledger.slots import Claim
from edgepool.scheduler.ledger.store import (
    JobSpec,
    blob_pieces,
    pack_batch,
    read_spec,
    unpack_batch,
)
from edgepool.scheduler.planning.fleet import Slot
from edgepool.worker.fetching import FetchPaused, ModelFetcher
from edgepool.worker.log import log
from edgepool.worker.models import Models
from edgepool.worker.settings import WorkerSettings


class TaskRunner:
    def __init__(self, address: Address, slot: Slot, settings: WorkerSettings) -> None:
        self._link = Link(address)
        self._slot = slot
        # Waiting for Redis or a model must end well before the time limit, which blames the rows.
        self._patience = settings.task_timeout / 3
        self._fetcher = ModelFetcher(self._link, slot)
        self._models = Models(self._fetcher.pieces, slot.memory)
        # A resumed run opens a new job under its old id, so the time of opening is in the key.
        self._spec = functools.lru_cache(8)(lambda job, opened: read_spec(self._link, job))

    def run(self, ticket: str) -> None:
        if (claim := self._claim(ticket)) is None:
            return
        self._fetcher.pause_at = time.monotonic() + self._patience
        try:
            self._run(ticket, claim)
        except FetchPaused:  # The next beat finds the task unfinished, and it is handed out again.
            log.info("job %s stage %d: its model is still on the way", claim.job, claim.stage)
        except (JobGone, wire.WireError) as error:
            if self._claim(ticket):  # The data of a task that nobody wants is deleted on purpose.
                slots.lose_job(self._link, claim.job, f"Redis lost or damaged its data: {error}.")
                self._claim(ticket)

    def _claim(self, ticket: str) -> Claim | None:
        return patiently(lambda: slots.claim(self._link, self._slot.id, ticket), self._patience)

    def _run(self, ticket: str, claim: Claim) -> None:
        start = time.perf_counter()
        recorder = Recorder(float(claim.now) - start)
        spec = self._spec(claim.job, claim.opened)
        name = f"stage {claim.stage}"
        with recorder.span("task", name, job=claim.job, task=claim.id, rows=claim.count):
            with recorder.span("transfer", "fetch rows"):
                rows = self._rows(claim)
            batch, backends, computing = self._compute(rows, claim, spec, recorder)
            outcome = slots.Outcome(len(batch), batch.failures, backends, computing, spec.traced)
            room = max(rows.nbytes, claim.room * claim.count)
            is_bounded = spec.streamed or claim.stage > 0 or batch.nbytes <= room
            with recorder.span("transfer", "send rows"):
                counted = self._commit(ticket, batch, outcome, spec, is_bounded)
        if counted and spec.traced:
            trace = claim.job, self._slot, recorder.spans
            patiently(lambda: slots.add_trace(self._link, *trace), self._patience)
        fate = "done" if counted else "ignored, as it is no longer this slot's"
        seconds = time.perf_counter() - start
        log.info("job %s %s: %d rows in %.3f s, %s", claim.job, name, claim.count, seconds, fate)

    def _compute(
        self, rows: Batch, claim: Claim, spec: JobSpec, recorder: Recorder
    ) -> tuple[Batch, str, float]:
        """The result, the backends that made it, and the seconds that they took."""
        if claim.verdict:
            return rows.failing({0: claim.verdict}), "", 0
        if not len(rows):
            return rows, "", 0
        with recorder.span("transfer", "fetch model"):
            runner = self._runner(spec, claim.stage)
        start = time.perf_counter()
        batch = runner.run(rows, recorder.workload if spec.traced else None)
        return batch, ",".join(sorted(runner.executor.used)), time.perf_counter() - start

    def _rows(self, claim: Claim) -> Batch:
        if not (pieces := blob_pieces(self._link, claim.job, claim.blob)):
            raise JobGone("a batch is missing, as if Redis had evicted it")
        batch = unpack_batch(pieces)
        if claim.count == len(batch):
            return batch
        part = batch.part(claim.first, claim.first + claim.count)
        return replace(part, failures=batch.failures) if claim.first == 0 else part

    def _runner(self, spec: JobSpec, index: int) -> StageRunner:
        stored = spec.stages[index]
        names = tuple(name for name in stored.backends if name in self._slot.speeds)
        threads = min(self._slot.threads, spec.threads or self._slot.threads)
        wanted = sum(stage.memory + stage.spare for stage in spec.stages)
        frugal = stored.spare > 0 and wanted > self._slot.memory
        runner = self._models.runner(stored, names, threads, frugal)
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

    def _commit(
        self, ticket: str, batch: Batch, outcome: slots.Outcome, spec: JobSpec, is_bounded: bool
    ) -> bool:
        """A result that `is_bounded` cannot pile up, so it goes in even when Redis is full.

        Otherwise the inputs that fill Redis could never be freed.
        """
        arguments = self._link, self._slot.id, ticket, outcome, pack_batch(batch), spec.volatile

        def commit() -> bool:
            try:
                return slots.commit(*arguments)
            except PoolFull:
                if not is_bounded:
                    raise
            return slots.commit(*arguments, urgent=True)

        return patiently(commit, self._patience)
