"""Plans a job for the live fleet, and opens it in the ledger."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from edgepool.ops import wire
from edgepool.ops.runtime.registry import NAMES, checked_names
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.errors import NoWorker
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.jobs import reroute
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.ledger.store import JobSpec, StoredStage, is_persistent, put_graph
from edgepool.scheduler.planning.fleet import Abilities, Needs, Slot
from edgepool.scheduler.planning.placement import Placed, place_models
from edgepool.scheduler.planning.routing import capable, unmet
from edgepool.scheduler.planning.task_size import Sizing, sizing
from edgepool.scheduler.planning.vocabulary import needed_by

_SILENT_SECONDS = 3


@dataclass(frozen=True)
class JobPlan:
    """`problem` says why the fleet that the plan was made for cannot run it."""

    placed: Sequence[Placed]
    needs: Needs
    sizing: Sizing
    problem: str | None

    def slot_count(self, slots: Sequence[Slot]) -> int:
        """How many of the slots can do some of the job."""
        admitted = [slot for slot in slots if self.needs.admits(slot)]
        return len({slot.id for need in self.needs.stages for slot in capable(need, admitted)})


def plan_job(request: JobRequest, slots: Sequence[Slot]) -> JobPlan:
    pipeline, options = request.pipeline, request.options
    allowed = checked_names(options.backends or NAMES)

    def placed_on(slots: Sequence[Slot]) -> Sequence[Placed]:
        def placing() -> Sequence[Placed]:
            return place_models(pipeline, allowed, options.split, slots)

        key = pipeline, *(slot.id for slot in slots)
        return request.warm.placed(key, placing) if request.warm else placing()

    tagged = [slot for slot in slots if Needs((), options.require).admits(slot)]
    placed = placed_on(tagged)
    abilities = _abilities(request, placed)
    admitted = [slot for slot in tagged if slot.abilities.covers(abilities)]
    if len(admitted) < len(tagged):
        placed = placed_on(admitted)
    needs = Needs([stage.need for stage in placed], options.require, abilities=abilities)
    input_bytes = sum(pipeline.survey.tensors[port.name].nbytes for port in pipeline.graph.inputs)
    result_bytes = pipeline.result_bytes or placed[-1].bytes_out
    row_sizes = request.source.row_bytes, input_bytes, result_bytes
    children = 1.0 if request.source.children is None else request.source.children.mean()
    sizes = sizing(placed, admitted, *row_sizes, options.batch_size, children)
    return JobPlan(placed, needs, sizes, unmet(needs, slots))


def admitted_plan(link: Link, request: JobRequest, can_wait: bool = True) -> JobPlan:
    """Refuses a job that no live worker can run, unless it is to wait for one."""
    deadline = time.monotonic() + _SILENT_SECONDS
    fleet = read_fleet(link)
    # Just after Redis restarts, every worker is silent until its next heartbeat.
    while (plan := plan_job(request, fleet.open)).problem and fleet.silent:
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
        fleet = read_fleet(link)
    if plan.problem and not (request.options.wait and can_wait):
        refused = "".join(
            f" The worker {name} was refused, as it speaks wire version {version}."
            for name, version in fleet.refused.items()
        )
        mend = ", or add --wait to queue the job" if can_wait else ""
        raise NoWorker(f"{plan.problem}{mend}.{refused}")
    return plan


def open_job(
    link: Link, job: str, request: JobRequest, plan: JobPlan, streamed: bool, resumed: int = 0
) -> JobSpec:
    """Replaces any job of this id. It is then ready for its rows, less the `resumed` ones."""
    pipeline, source, options = request.pipeline, request.source, request.options
    notes = {**source.notes, "resumed": resumed}
    jobs.open_job(link, job, pipeline.name, int(source.count), options.priority, plan.needs, notes)
    if request.warm:
        jobs.keep_warm(link, job)
    with request.warm.lock if request.warm else contextlib.nullcontext():
        models = [put_graph(link, job, placed.stage.graph) for placed in plan.placed]
    volatile = streamed and (request.warm.is_persistent if request.warm else is_persistent(link))
    spec = _spec(request, plan.placed, models, streamed, volatile)
    jobs.describe(link, job, wire.pack(spec))
    reroute(link, job, read_fleet(link))
    return spec


def _abilities(request: JobRequest, placed: Sequence[Placed]) -> Abilities:
    """What a slot must know to run the job, read from the descriptors that `open_job` packs."""
    spec = _spec(request, placed, [""] * len(placed), streamed=True, volatile=True)
    graphs = (each.stage.graph for each in placed)
    return needed_by([spec, *graphs], has_children=bool(request.pipeline.form.keys))


def _spec(
    request: JobRequest,
    placed: Sequence[Placed],
    models: Sequence[str],
    streamed: bool,
    volatile: bool,
) -> JobSpec:
    pipeline, options = request.pipeline, request.options
    return JobSpec(
        tuple(map(_stored, placed, models)),
        pipeline.before,
        pipeline.last_steps,
        options.threads,
        bool(options.trace),
        streamed,
        volatile,
        pipeline.splitter,
    )


def _stored(placed: Placed, model: str) -> StoredStage:
    stage, need = placed.stage, placed.need
    steps = stage.before, stage.after, stage.within
    return StoredStage(model, stage.backends, stage.keeps, need.memory, need.spare, *steps)
