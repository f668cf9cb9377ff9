"""Cuts a graph into stages by what each backend's validation answers. Pure functions."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from edgepool.ops.errors import Unsupported
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.stage import Stage
from edgepool.ops.rows.state import state_names
from edgepool.ops.runtime.survey import Survey
from edgepool.scheduler.options import Split

_LISTED_REFUSALS = 3


@immutable
class Tag:
    """Who takes a node, best first, and why the others do not."""

    node: Node
    backends: tuple[str, ...]
    refused: Mapping[str, str]


def tag(survey: Survey, backends: Sequence[str]) -> list[Tag]:
    """Asks each backend about each node. `reference` gets only what no other takes."""
    tags = []
    for surveyed in survey.nodes:
        refused = {name: why for name in backends if (why := surveyed.refusal(name))}
        capable = tuple(name for name in backends if name not in refused)
        fast = tuple(name for name in capable if name != "reference")
        tags.append(Tag(surveyed.node, fast or capable, refused))
    if stranded := [tag for tag in tags if not tag.backends]:
        lines = [
            f"  {tag.node.kind} {tag.node.id!r}: {name} says that {why}"
            for tag in stranded[:_LISTED_REFUSALS]
            for name, why in tag.refused.items()
        ]
        raise Unsupported(
            f"No allowed backend takes {len(stranded)} of the model's workloads:\n"
            + "\n".join(lines)
            + "\nAllow another backend, such as reference."
        )
    return tags


def partition(
    graph: FrozenGraph, tags: Sequence[Tag], allowed: Sequence[str], ends: Sequence[int]
) -> list[Stage]:
    """A stage for each run of nodes up to one of `ends`, with the shape arithmetic it needs."""
    runs = [tags[start:end] for start, end in itertools.pairwise([0, *ends])] or [()]
    earlier = {name for tag in tags for name in tag.node.outputs} | {p.name for p in graph.inputs}
    keeps = [port.name for port in graph.outputs]
    stages = []
    for run in reversed(runs):
        earlier -= {name for tag in run for name in tag.node.outputs}
        section = graph.section([name for name in keeps if name not in earlier], given=earlier)
        backends = tuple(name for name in allowed if not any(name in tag.refused for tag in run))
        stages.append(Stage(section, backends, tuple(keeps)))
        passing = [name for name in keeps if name in earlier]
        keeps = list(dict.fromkeys([*passing, *(port.name for port in section.inputs)]))
    return stages[::-1]


def stage_ends(
    tags: Sequence[Tag], split: Split, choose: Callable[[], list[int]] | None = None
) -> list[int]:
    """Unless `choose` knows better, a stage is as long as one backend can take."""
    if state_names(name for tag in tags for name in tag.node.outputs):
        return [len(tags)]  # State goes from the graph's end to its start, within one task.
    if split == "workload" or not tags:
        return list(range(1, len(tags) + 1))
    if choose:
        return choose()
    ends, shared = [], set(tags[0].backends)
    for at, tag in enumerate(tags):
        if not (shared := shared & set(tag.backends)):
            ends.append(at)
            shared = set(tag.backends)
    return [*ends, len(tags)]
