"""Where to cut a model for a given fleet, by the cost of compute and transfer. Pure functions."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgepool.ops.compiler.primitives import Convolution
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.immutable import immutable
from edgepool.ops.layers.quantised.integer import EIGHT_BITS
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.ops.rows.stage import Stage
from edgepool.ops.runtime.registry import checked_names
from edgepool.ops.runtime.survey import Survey, SurveyedNode
from edgepool.scheduler.options import Split
from edgepool.scheduler.planning.fleet import Need, Slot
from edgepool.scheduler.planning.partition import Tag, partition, stage_ends, tag
from edgepool.scheduler.planning.routing import capable

_WORK_PER_ELEMENT = 8
"""Writing an element takes about as long as this many multiplications in a product."""
_WINOGRAD_GROWTH = 4
_TASK_SECONDS_PER_ROW = 3e-3 / 64
_UNPLACED_SECONDS = 1e6
_PIPELINE_STAGE_SECONDS = 1e3


@immutable
class Placed:
    """A stage, what it needs, and the bytes of one row that leave it."""

    stage: Stage
    need: Need
    bytes_out: int


def place(
    graph: FrozenGraph, survey: Survey, allowed: Sequence[str], split: Split, slots: Sequence[Slot]
) -> tuple[list[Tag], list[Placed]]:
    """The stages that take the least time a row on these slots, all working at once."""
    tags = tag(survey, allowed)
    chain = _Chain(graph, survey, tags, allowed, slots)
    ends = stage_ends(tags, split, chain.cheapest_ends)
    needs = [chain.need(*span) for span in itertools.pairwise([0, *ends])] or [Need(allowed)]
    stages = zip(partition(graph, tags, allowed, ends), needs, strict=True)
    return tags, [Placed(stage, need, _bytes(survey, stage.keeps)) for stage, need in stages]


def place_models(
    pipeline: RowPipeline, allowed: Sequence[str], split: Split, slots: Sequence[Slot]
) -> list[Placed]:
    """A second model is cut and routed by its own needs."""
    _, own = place(pipeline.graph, pipeline.survey, allowed, split, slots)
    if not (then := pipeline.then):
        return own
    tagged = [slot for slot in slots if set(then.tags) <= set(slot.tags)]
    second = place_models(then.pipeline, checked_names(then.backends or allowed), split, tagged)
    stages = pipeline.joined([x.stage for x in own], [x.stage for x in second])
    own[-1] = replace(own[-1], bytes_out=then.row_bytes)
    own += [replace(x, need=replace(x.need, tags=then.tags)) for x in second]
    return [replace(placed, stage=stage) for placed, stage in zip(own, stages, strict=True)]


def pool_speed(need: Need, slots: Sequence[Slot]) -> float:
    """Multiplications a second, with every capable slot at work."""
    return sum(map(need.speed_on, capable(need, slots)))


def transfer_seconds(row_bytes: int, slots: Sequence[Slot]) -> float:
    """For one row, into Redis and out again. All slots share the broker's link."""
    if not slots:
        return 0
    return 2 * row_bytes / max(slot.link for slot in slots) + _TASK_SECONDS_PER_ROW / len(slots)


def _takers(tag: Tag, allowed: Sequence[str], live: set[str]) -> set[str]:
    """The best backends for a node that the fleet has; failing that, any that take it."""
    willing = {name for name in allowed if name not in tag.refused}
    return live.intersection(tag.backends) or live & willing or set(tag.backends)


def _bytes(survey: Survey, names: Sequence[str]) -> int:
    return sum(survey.tensors[name].nbytes for name in names if name in survey.tensors)


def _work(surveyed: SurveyedNode) -> float:
    elements = sum(op.output.size for op in surveyed.ops)
    return surveyed.multiplications + _WORK_PER_ELEMENT * elements


def _is_int8(surveyed: SurveyedNode) -> bool:
    return any(op.inputs[0].dtype.name in EIGHT_BITS for op in surveyed.ops)


def _spare(surveyed: SurveyedNode) -> int:
    return _WINOGRAD_GROWTH * sum(
        op.inputs[1].storage.nbytes
        for op in surveyed.ops
        if isinstance(layer := op.primitive, Convolution)
        if layer.groups == 1 and min(layer.window.kernel) > 1
    )


class _Chain:
    """The nodes in order. A stage is any run of them, so branches may cross a cut."""

    def __init__(
        self,
        graph: FrozenGraph,
        survey: Survey,
        tags: Sequence[Tag],
        allowed: Sequence[str],
        slots: Sequence[Slot],
    ) -> None:
        self._slots = slots
        self._budgets = sorted({slot.memory for slot in slots})
        self._speeds: dict[tuple[tuple[str, ...], int], list[float]] = {}
        live = {name for slot in slots for name in slot.speeds}
        self._takers = [_takers(tag, allowed, live) for tag in tags]
        self._nodes, self._tags, self._allowed = survey.nodes, tags, allowed
        self._works = [_work(surveyed) for surveyed in survey.nodes]
        self._int8_works = [_work(x) * _is_int8(x) for x in survey.nodes]
        self._float16 = graph.float16
        self._spares = [_spare(surveyed) for surveyed in survey.nodes]
        self._outputs = [_bytes(survey, tag.node.outputs) for tag in tags]
        born = {port.name: 0 for port in graph.inputs}
        born.update((name, at + 1) for at, tag in enumerate(tags) for name in tag.node.outputs)
        last = {name: at for at, tag in enumerate(tags) for name in tag.node.inputs}
        last.update((port.name, len(tags)) for port in graph.outputs)
        self._crossing = [0] * (len(tags) + 1)
        """The bytes of a row that are alive before each node, and after the last."""
        for name, first in born.items():
            size = _bytes(survey, [name])
            for at in range(first, last.get(name, -1) + 1):
                self._crossing[at] += size

    def need(self, start: int, end: int) -> Need:
        return next(itertools.islice(self._growing(start), end - start - 1, None))

    def cheapest_ends(self) -> list[int]:
        count = len(self._tags)
        whole = list(self._growing(0))[-1]
        fits_all = all(whole.memory <= budget for budget in self._budgets)
        if fits_all and all(takers == self._takers[0] for takers in self._takers):
            return [count]
        weights = {name: size for found in self._nodes for name, size in found.weights.items()}
        memory = max(whole.memory, sum(weights.values()))
        is_pipeline = all(budget < memory for budget in self._budgets)
        cuts = [transfer_seconds(size, self._slots) for size in self._crossing]
        total_work = max(sum(self._works), 1)
        best: list[tuple[float, list[int]]] = [(0, [])] + [(math.inf, [])] * count
        for start in range(count):
            before, ends = best[start]
            for end, need in enumerate(self._growing(start), start + 1):
                seconds = self._compute_seconds(need)
                if is_pipeline:  # As few stages as fit, and even ones: the slowest sets the pace.
                    seconds += _PIPELINE_STAGE_SECONDS + seconds * need.work / total_work
                if before + seconds + cuts[end] < best[end][0]:
                    best[end] = before + seconds + cuts[end], [*ends, end]
        return best[count][1]

    def _compute_seconds(self, need: Need) -> float:
        kind = tuple(need.backends), bisect.bisect_left(self._budgets, need.memory)
        if kind not in self._speeds:
            pure = (replace(need, work=1, int8_work=share) for share in (0, 1))
            self._speeds[kind] = [pool_speed(own, self._slots) for own in pure]
        floats, integers = self._speeds[kind]
        if floats:
            return (need.work - need.int8_work) / floats + need.int8_work / integers
        # A stage that no slot can run is kept short, so the error names only the nodes at fault.
        too_large = any(map(need.backend_on, self._slots))
        return _UNPLACED_SECONDS * (need.nodes**2 if too_large else need.nodes + 1)

    def _growing(self, start: int) -> Iterator[Need]:
        """The needs of ever longer stages from one node on, while a backend takes them all."""
        need = Need(self._allowed, float16=self._float16)
        shared = set(self._allowed)
        seen: set[str] = set()
        for at in range(start, len(self._tags)):
            tag, weights = self._tags[at], self._nodes[at].weights
            if not (shared := shared & self._takers[at]):
                return
            need = replace(
                need,
                backends=tuple(name for name in need.backends if name not in tag.refused),
                weights=need.weights + sum(n for name, n in weights.items() if name not in seen),
                tensors=max(need.tensors, self._crossing[at] + self._outputs[at]),
                work=need.work + self._works[at],
                int8_work=need.int8_work + self._int8_works[at],
                nodes=need.nodes + 1,
                spare=need.spare + self._spares[at],
            )
            seen.update(weights)
            yield need
