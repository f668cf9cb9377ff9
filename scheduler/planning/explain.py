"""Says where each node of a model would run, and why."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.rows.stage import Stage
from edgepool.ops.runtime.survey import Survey
from edgepool.scheduler.options import Split
from edgepool.scheduler.planning.fleet import Needs, Slot
from edgepool.scheduler.planning.partition import Tag
from edgepool.scheduler.planning.placement import Placed, place, transfer_seconds
from edgepool.scheduler.planning.routing import lacking, route, unmet
from edgepool.scheduler.planning.vocabulary import needed_by
from edgepool.scheduler.units import megabytes


def explain_here(survey: Survey, tags: Sequence[Tag], stages: Sequence[Stage]) -> dict[str, Any]:
    """For a run in this process, where backends go by their order."""
    described = [{"backend": stage.backends[0], "workloads": stage.node_ids} for stage in stages]
    return _described(survey, tags, described)


def explain(
    graph: FrozenGraph,
    survey: Survey,
    allowed: Sequence[str],
    split: Split,
    tags: Sequence[str],
    slots: Sequence[Slot],
) -> dict[str, Any]:
    """For the slots of a pool."""
    needs = Needs((), tags, abilities=needed_by([graph]))
    admitted = [slot for slot in slots if needs.admits(slot)]
    tagged, placed = place(graph, survey, allowed, split, admitted)
    needs = replace(needs, stages=[stage.need for stage in placed])
    routes = route(needs, slots)
    stages = []
    for index, stage in enumerate(placed):
        holders = [slot for slot in admitted if index in routes[slot.id]]
        others = [slot for slot in slots if slot not in holders]
        fastest = max(holders, key=stage.need.speed_on, default=None)
        following = placed[index + 1] if index + 1 < len(placed) else None
        stages.append(
            {
                "backend": (fastest and stage.need.backend_on(fastest)) or stage.need.backends[0],
                "workloads": stage.stage.node_ids,
                "weights": stage.need.weights,
                "bytes_out": stage.bytes_out,
                "transfer_seconds": transfer_seconds(stage.bytes_out, admitted),
                "slots": [_holder(stage, slot) for slot in holders],
                "passed_over": {_name(slot): _why_not(stage, slot, needs) for slot in others},
                "reason": _why_it_ends(stage, following, split, admitted),
            }
        )
    return {**_described(survey, tagged, stages), "problem": unmet(needs, slots)}


def _described(
    survey: Survey, tagged: Sequence[Tag], stages: list[dict[str, Any]]
) -> dict[str, Any]:
    places = {id: index for index, stage in enumerate(stages) for id in stage["workloads"]}
    workloads = [
        {
            "id": surveyed.node.id,
            "kind": surveyed.node.kind,
            "backend": stages[places[surveyed.node.id]]["backend"],
            "refused": dict(tag.refused),
            "stage": places[surveyed.node.id],
            "multiplications": surveyed.multiplications,
        }
        for surveyed, tag in zip(survey.nodes, tagged, strict=True)
        if surveyed.node.id in places
    ]
    return {"workloads": workloads, "stages": stages}


def _name(slot: Slot) -> str:
    return f"{slot.worker}/{slot.kind}"


def _holder(stage: Placed, slot: Slot) -> dict[str, Any]:
    return {
        "worker": slot.worker,
        "slot": slot.kind,
        "backend": stage.need.backend_on(slot),
        "seconds": stage.need.work / stage.need.speed_on(slot),
    }


def _why_not(stage: Placed, slot: Slot, needs: Needs) -> str:
    if not slot.abilities.covers(needs.abilities):
        return lacking(needs.abilities, slot)
    if not needs.admits(slot):
        return f"it lacks the tag {', '.join(sorted(set(needs.tags) - set(slot.tags)))}"
    if not stage.need.backend_on(slot):
        return f"{' and '.join(slot.speeds)} is not allowed, or refuses one of the workloads"
    if stage.need.memory > slot.memory:
        return (
            f"the stage needs {megabytes(stage.need.memory)}, and it has {megabytes(slot.memory)}"
        )
    if stage.need.backend_on(slot) == "reference":
        return "reference is too slow to help"
    return "its memory holds other stages"


def _why_it_ends(
    stage: Placed, following: Placed | None, split: Split, slots: Sequence[Slot]
) -> str:
    if following is None:
        return "the model ends here"
    if split == "workload":
        return "--split workload"
    if set(stage.need.backends) != set(following.need.backends):
        changed = sorted(set(stage.need.backends) ^ set(following.need.backends))
        return f"a cut here lets {' and '.join(changed)} take a share, which pays for the transfer"
    smallest = min((slot.memory for slot in slots), default=math.inf)
    if stage.need.weights + following.need.memory > smallest:
        return "both sides together would not fit a worker's memory, and this cut costs least"
    return "this cut costs least"
