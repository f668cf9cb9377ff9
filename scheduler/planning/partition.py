"""Cuts a graph into stages by what each backend's validation answers. Pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from edgepool.ops.errors import Unsupported
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.rows.stage import Stage
from edgepool.ops.runtime.survey import Survey

Split: TypeAlias = Literal["auto", "workload"]
_LISTED_REFUSALS = 3


@dataclass(frozen=True)
class Tag:
    """Who takes a workload, best first, and why the others do not."""

    node: Node
    backends: tuple[str, ...]
    refused: Mapping[str, str]


def tag(survey: Survey, backends: Sequence[str]) -> list[Tag]:
    """Asks each backend about each workload. `reference` gets only what no other takes."""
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
    graph: FrozenGraph, tags: Sequence[Tag], split: Split, default: Sequence[str]
) -> list[Stage]:
    """`auto` joins neighbours for as long as one backend takes them all.

    `default` runs a graph that has no workloads at all.
    """
    groups: list[tuple[list[Node], tuple[str, ...]]] = []
    for tag in tags:
        shared = tuple(name for name in groups[-1][1] if name in tag.backends) if groups else ()
        if shared and split == "auto":
            groups[-1][0].append(tag.node)
            groups[-1] = groups[-1][0], shared
        else:
            groups.append(([tag.node], tag.backends))
    return cut(graph, groups or [([], tuple(default))])


def cut(
    graph: FrozenGraph, groups: Sequence[tuple[Sequence[Node], tuple[str, ...]]]
) -> list[Stage]:
    """A stage for each run of workloads. Each repeats the shape arithmetic that it needs."""
    made = [{name for node in nodes for name in node.outputs} for nodes, _ in groups]
    earlier = {name for names in made for name in names} | {port.name for port in graph.inputs}
    keeps = [port.name for port in graph.outputs]
    stages = []
    for (_, backends), own in zip(reversed(groups), reversed(made), strict=True):
        earlier -= own
        section = graph.section([name for name in keeps if name not in earlier], given=earlier)
        stages.append(Stage(section, backends, tuple(keeps)))
        passing = [name for name in keeps if name in earlier]
        keeps = list(dict.fromkeys([*passing, *(port.name for port in section.inputs)]))
    return stages[::-1]
