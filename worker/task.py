"""One task, in the process that runs kernels: claim it, fetch its batch, run it, commit."""

import functools
import json
import logging
import time
from dataclasses import dataclass, replace

import edgepool.ops.layers
import edgepool.ops.rows.steps  # noqa: F401  Unpacking builds only the descriptors that are imported.
from edgepool.ops import wire
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.stage import StageRunner
from edgepool.ops.runtime.trace import Recorder
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.errors import JobGone, PoolFull
from edgepool.scheduler.ledger.store import JobSpec, blob_pieces, pack_batch, unpack_batch
from edgepool.scheduler.planning.fleet import Slot
from edgepool.worker.models import Models
from edgepool.worker.settings import WorkerSettings

log = logging.getLogger("edgepool")


@dataclass(frozen=True)
class Claim:
    """A task as the ledger hands it out. With a `verdict`, its row is to fail for that reason."""

    job: str
    opened: str
    id: str
    stage: int
    blob: str
    first: int
    count: int
    now: str
    verdict: str | None = None


class TaskRunner:
    def __init__(self, address: Address, slot: Slot, settings: WorkerSettings) -> None:
        self._link = Link(address)
        self._slot = slot
        # Waiting for Redis must end well before the time limit, which would blame the rows.
        self._patience = settings.task_timeout / 3
        self._models = Models(self._link, slot.memory, settings.keeps_models)
        self._spec = functools.lru_cache(maxsize=8)(self._read_spec)

    def run(self, ticket: str) -> None:
        if (claim := self._claim(ticket)) is None:
            return
        try:
            self._run(ticket, claim)
        except (JobGone, wire.WireError) as error:
            if self._claim(ticket):  # Else its data went because the task is no longer wanted.
                self._link.call("lose", claim.job, f"Redis lost or damaged its data: {error}.")
                self._claim(ticket)

    def _claim(self, ticket: str) -> Claim | None:
        reply = patiently(lambda: self._link.call("claim", self._slot.id, ticket), self._patience)
        return Claim(**json.loads(reply)) if reply else None

    def _run(self, ticket: str, claim: Claim) -> None:
        start = time.perf_counter()
        recorder = Recorder(float(claim.now) - start)
        spec = self._spec(claim.job, claim.opened)
        name = f"stage {claim.stage}"
        with recorder.span("task", name, job=claim.job, task=claim.id, rows=claim.count):
            with recorder.span("transfer", "fetch rows"):
                rows = self._rows(claim)
            batch, backends = self._compute(rows, claim, spec, recorder)
            is_bounded = spec.streamed or claim.stage > 0 or batch.nbytes <= rows.nbytes
            with recorder.span("transfer", "send rows"):
                counted = self._commit(ticket, batch, backends, spec, is_bounded)
        if counted and spec.traced:
            trace = wire.pack((self._slot.worker, self._slot.kind, recorder.spans))
            patiently(lambda: self._link.call("trace", claim.job, trace), self._patience)
        outcome = "done" if counted else "ignored, as it is no longer this slot's"
        seconds = time.perf_counter() - start
        log.info("job %s %s: %d rows in %.3f s, %s", claim.job, name, claim.count, seconds, outcome)

    def _compute(
        self, rows: Batch, claim: Claim, spec: JobSpec, recorder: Recorder
    ) -> tuple[Batch, str]:
        """The result, and the backends that made it."""
        if claim.verdict:
            return rows.failing({0: claim.verdict}), ""
        if not len(rows):
            return rows, ""
        with recorder.span("transfer", "fetch model"):
            runner = self._runner(spec, claim.stage)
        batch = runner.run(rows, recorder.workload if spec.traced else None)
        return batch, ",".join(sorted(runner.executor.used))

    def _read_spec(self, job: str, opened: str) -> JobSpec:
        """`opened` tells apart the jobs that a resumed run opens under one id."""
        if (packed := self._link.command("HGET", self._link.key("job", job), "spec")) is None:
            raise JobGone("the job's description is missing")
        spec: JobSpec = wire.unpack(packed)
        return spec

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
            before=spec.before if index == 0 else (),
            after=spec.after if index == len(spec.stages) - 1 else (),
        )
        return runner

    def _commit(
        self, ticket: str, batch: Batch, backends: str, spec: JobSpec, is_bounded: bool
    ) -> bool:
        """A full Redis would stay full if results could not go in, so those that are known not to
        pile up go in all the same."""
        example = next(iter(batch.failures.values()), "")[:500].encode(errors="replace")
        outcome = len(batch), len(batch.failures), backends, example, int(spec.traced)
        call = functools.partial(self._link.call, "commit", self._slot.id, ticket, *outcome)
        pieces = pack_batch(batch)

        def commit() -> bool:
            try:
                return bool(call(upload=pieces, volatile=spec.volatile))
            except PoolFull:
                if not is_bounded:
                    raise
            return bool(call(upload=pieces, volatile=spec.volatile, urgent=True))

        return patiently(commit, self._patience)
