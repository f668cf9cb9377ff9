"""Plans a job for the live fleet, and opens it in the ledger."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.immutable import immutable
from edgepool.ops.runtime.registry import NAMES, checked_names
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.client.background import Background
from edgepool.scheduler.client.request import JobRequest
from edgepool.scheduler.client.shrinking import shrunk_if_quicker
from edgepool.scheduler.client.uplink import Uplink
from edgepool.scheduler.errors import NoWorker
from edgepool.scheduler.ledger import trips
from edgepool.scheduler.ledger.store import JobSpec, StoredStage, graph_hash, pack_graph
from edgepool.scheduler.ledger.trips import PoolState
from edgepool.scheduler.planning.fleet import Abilities, Needs, Slot
from edgepool.scheduler.planning.placement import Placed, place_models
from edgepool.scheduler.planning.routing import capable, unmet
from edgepool.scheduler.planning.task_size import Sizing, sizing
from edgepool.scheduler.planning.vocabulary import needed_by

_SILENT_SECONDS = 3
_PIECES_AT_ONCE = 8


@immutable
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
    placing, key = functools.partial(_place, request, slots), (pipeline, *(x.id for x in slots))
    placed, needs, admitted = request.warm.placed(key, placing) if request.warm else placing()
    input_bytes = sum(pipeline.survey.tensors[port.name].nbytes for port in pipeline.graph.inputs)
    result_bytes = pipeline.result_bytes or placed[-1].bytes_out
    row_sizes = request.source.row_bytes, input_bytes, result_bytes
    children = 1.0 if request.source.children is None else request.source.children.mean()
    sizes = sizing(placed, admitted, *row_sizes, options.batch_size, children)
    return JobPlan(placed, needs, sizes, unmet(needs, slots))


def _place(
    request: JobRequest, slots: Sequence[Slot]
) -> tuple[Sequence[Placed], Needs, Sequence[Slot]]:
    """The stages, what they need, and the slots that are admitted to them."""
    options = request.options
    allowed = checked_names(options.backends or NAMES)
    tagged = [slot for slot in slots if Needs((), options.require).admits(slot)]
    placed = place_models(request.pipeline, allowed, options.split, tagged)
    abilities = _abilities(request, placed)
    admitted = [slot for slot in tagged if slot.abilities.covers(abilities)]
    if len(admitted) < len(tagged):
        placed = place_models(request.pipeline, allowed, options.split, admitted)
    needs = Needs([stage.need for stage in placed], options.require, abilities=abilities)
    return placed, needs, admitted


def admitted_plan(
    link: Link, request: JobRequest, can_wait: bool = True
) -> tuple[JobRequest, JobPlan, PoolState]:
    """Refuses a job that no live worker can run, unless it is to wait for one.

    The request that it gives is the one to run, as its source may have taken over the decoding.
    """
    deadline = time.monotonic() + _SILENT_SECONDS
    pool = request.warm.recent_pool() if request.warm else trips.read_pool(link)
    # Just after Redis restarts, every worker is silent until its next heartbeat.
    while (plan := plan_job(request, pool.fleet.open)).problem and pool.fleet.silent:
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
        pool = trips.read_pool(link)
    if plan.problem and request.warm:
        request.warm.forget_pool()
    if plan.problem and not (request.options.wait and can_wait):
        refused = "".join(
            f" The worker {name} was refused, as it speaks wire version {version}."
            for name, version in pool.fleet.refused.items()
        )
        if pool.fleet.has_outdated:
            refused += " Some workers are of an earlier release, and take no new job: upgrade them."
        mend = ", or add --wait to queue the job" if can_wait else ""
        raise NoWorker(f"{plan.problem}{mend}.{refused}")
    pool_seconds = plan.sizing.pace * len(plan.placed) / max(plan.slot_count(pool.fleet.open), 1)
    if (shrunk := shrunk_if_quicker(link, request, pool_seconds)) is not request:
        return shrunk, plan_job(shrunk, pool.fleet.open), pool
    return request, plan, pool


def open_job(
    link: Link,
    job: str,
    request: JobRequest,
    plan: JobPlan,
    pool: PoolState,
    resumed: int = 0,
    check_room: Callable[[int], None] | None = None,
) -> JobSpec:
    """Replaces any job of this id. It is then ready for its rows, less the `resumed` ones.

    With `check_room` the job is not streamed, and sets room aside for its rows. That function gets
    the bytes that other jobs have set aside, and may refuse the job before its model is sent.
    """
    pipeline, source, warm = request.pipeline, request.source, request.warm
    streamed, one_thread = check_room is None, warm.lock if warm else contextlib.nullcontext()
    with one_thread:
        models = [graph_hash(placed.stage.graph) for placed in plan.placed]
    spec = _spec(request, plan.placed, models, streamed, streamed and pool.is_persistent)
    opening = trips.Opening(
        pipeline.name,
        int(source.count),
        request.options.priority,
        plan.needs,
        {**source.notes, "resumed": resumed, **pipeline.form.precisions},
        spec,
        None if streamed else (plan.sizing.resting_bytes, int(source.row_bytes)),
        is_warm=bool(warm),
        replaces=warm.succeed() if warm else None,
    )
    missing, promised = trips.open_job(link, job, opening, pool.fleet)
    if check_room:
        check_room(promised)
    for model, placed in dict(zip(models, plan.placed, strict=True)).items():
        if model in missing:
            with one_thread:
                if not (warm and trips.has_model(link, model)):
                    _send_model(link, job, model, placed.stage.graph)
    return spec


def _send_model(link: Link, job: str, model: str, graph: FrozenGraph) -> None:
    pieces = pack_graph(graph)
    with Background() as background:
        uplink = Uplink(link, background)
        step = 1 if uplink.is_far else _PIECES_AT_ONCE
        for start in range(0, len(pieces), step):
            part = slice(start, start + step)
            trip = functools.partial(trips.add_to_model, link, job, model, pieces, part)
            uplink.send(trip, is_last=part.stop >= len(pieces))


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
