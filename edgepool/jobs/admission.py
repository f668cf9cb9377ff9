"""Plans a job for the live fleet, and opens it in the ledger."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from edgepool.jobs.work import Work
from edgepool.ops import wire
from edgepool.ops.errors import InputError
from edgepool.ops.runtime.registry import NAMES, checked_names
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import NoWorker
from edgepool.scheduler.ledger.calls import read_fleet, reroute
from edgepool.scheduler.ledger.store import JobSpec, StoredStage, is_persistent, put_graph
from edgepool.scheduler.planning.fleet import Needs, Slot
from edgepool.scheduler.planning.placement import Placed, place
from edgepool.scheduler.planning.routing import capable, unmet
from edgepool.scheduler.planning.task_size import Sizing, sizing

_SILENT_SECONDS = 3
_TOP_ENTRY_BYTES = 12


@dataclass(frozen=True)
class JobPlan:
    """`problem` says why the fleet that it was made for cannot run it."""

    placed: Sequence[Placed]
    needs: Needs
    sizing: Sizing
    problem: str | None

    def slot_count(self, slots: Sequence[Slot]) -> int:
        """How many of the slots can do some of the job."""
        admitted = [slot for slot in slots if self.needs.admits(slot)]
        return len({slot.id for need in self.needs.stages for slot in capable(need, admitted)})


def plan_job(work: Work, slots: Sequence[Slot]) -> JobPlan:
    options = work.options
    allowed = checked_names(options.backends or NAMES)
    admitted = [slot for slot in slots if Needs((), options.require).admits(slot)]
    _, placed = place(work.graph, work.survey, allowed, options.split, admitted)
    needs = Needs([stage.need for stage in placed], options.require)
    input_bytes = sum(work.survey.tensors[port.name].nbytes for port in work.graph.inputs)
    result_bytes = options.top_k * _TOP_ENTRY_BYTES if options.top_k else placed[-1].bytes_out
    row_sizes = work.source.row_bytes, input_bytes, result_bytes
    sizes = sizing(placed, admitted, *row_sizes, options.batch_size)
    return JobPlan(placed, needs, sizes, unmet(needs, slots))


def admitted_plan(link: Link, work: Work, can_wait: bool = True) -> JobPlan:
    """Refuses a job that no live worker can run, unless it is to wait for one."""
    priority: object = work.options.priority
    if not isinstance(priority, Integral):  # The ledger compares it with every other job's.
        raise InputError(f"--priority must be a whole number, not {priority!r}.")
    deadline = time.monotonic() + _SILENT_SECONDS
    fleet = read_fleet(link)
    # Just after Redis restarts, every worker is silent until its next heartbeat.
    while (plan := plan_job(work, fleet.open)).problem and fleet.silent:
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
        fleet = read_fleet(link)
    if plan.problem and not (work.options.wait and can_wait):
        refused = "".join(
            f" The worker {name} was refused, as it speaks wire version {version}."
            for name, version in fleet.refused.items()
        )
        mend = ", or add --wait to queue the job" if can_wait else ""
        raise NoWorker(f"{plan.problem}{mend}.{refused}")
    return plan


def open_job(link: Link, job: str, work: Work, plan: JobPlan, streamed: bool) -> JobSpec:
    """Replaces any job of this id. It is then ready for rows."""
    name = work.name.encode(errors="replace")
    counts = int(work.source.count), int(work.options.priority), len(plan.placed)
    link.call("open", job, name, *counts, plan.needs.to_json(), json.dumps(work.source.notes))
    stages = tuple(_stored(link, job, placed) for placed in plan.placed)
    options, volatile = work.options, streamed and is_persistent(link)
    spec = JobSpec(
        stages, work.before, work.after, options.threads, bool(options.trace), streamed, volatile
    )
    link.call("describe", job, wire.pack(spec))
    reroute(link, job, read_fleet(link))
    return spec


def _stored(link: Link, job: str, placed: Placed) -> StoredStage:
    stage, need = placed.stage, placed.need
    model = put_graph(link, job, stage.graph)
    return StoredStage(model, stage.backends, stage.keeps, need.memory, need.spare)
