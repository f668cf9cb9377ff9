"""What workers advertise, and what a job's stages need of them."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, fields
from typing import Any, Self

from edgepool.ops.immutable import immutable

BASIC_SPEED = 1e8
"""Multiplications a second that are assumed of `reference`, which is not worth timing."""

SPEED_UPS = "speed_ups"
"""Its key in a slot's `board`, where earlier releases pass over it."""

BESIDE_A_GPU = "beside_a_gpu"
"""The key in a CPU slot's `board` that says that its cores also decode for a GPU."""

WORTH_A_CPU = 1 / 8
"""Below this share of their GPU's speed, cores add less by computing than decoding loses."""

_WORD, _MODULE = "edgepool:knows:", "edgepool:imports:"


@immutable
class Abilities:
    """The `words` of `vocabulary.py`, and the optional `modules`, that a slot has or a job needs.

    They are stored among the tags, which the routers of every release compare.
    """

    words: frozenset[str] = frozenset()
    modules: frozenset[str] = frozenset()

    def covers(self, needed: Self) -> bool:
        return needed.words <= self.words and needed.modules <= self.modules


def _as_dict(record: "Slot | Need | Needs") -> dict[str, Any]:
    """Unlike `asdict` it copies no value, which would be much of a small job's time."""
    return {x.name: getattr(record, x.name) for x in fields(record) if x.name != "abilities"}


def _stored(record: "Slot | Needs") -> dict[str, Any]:
    hidden = [_WORD + word for word in record.abilities.words]
    hidden += (_MODULE + module for module in record.abilities.modules)
    return {**_as_dict(record), "tags": [*record.tags, *sorted(hidden)]}


def _loaded(text: str) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(text)
    words, modules = (
        frozenset(tag.removeprefix(mark) for tag in found["tags"] if tag.startswith(mark))
        for mark in (_WORD, _MODULE)
    )
    tags = [tag for tag in found["tags"] if not tag.startswith((_WORD, _MODULE))]
    return {**found, "tags": tags, "abilities": Abilities(words, modules)}


@immutable
class Slot:
    """A worker's CPU cores of one kind, or one of its GPUs.

    `speeds` has the multiplications a second measured on each backend. `memory` is the budget in
    bytes for weights and tensors, and `link` the bytes a second measured to Redis.
    """

    id: str
    worker: str
    kind: str
    speeds: Mapping[str, float]
    memory: int
    tags: Sequence[str] = ()
    link: float = 1e8
    threads: int = 1
    device: str = ""
    board: Mapping[str, Any] = field(default_factory=dict)
    abilities: Abilities = Abilities()

    def to_json(self) -> str:
        return json.dumps(_stored(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**_loaded(text))


@immutable
class Need:
    """What a slot must have to run a stage, and what one row of it costs.

    `spare` is the further memory with which it runs faster, on weights packed for Winograd.
    """

    backends: Sequence[str]
    weights: int = 0
    tensors: int = 0
    work: float = 0
    nodes: int = 0
    spare: int = 0
    tags: Sequence[str] = ()
    """Those that the stage requires besides the job's."""
    int8_work: float = 0
    """The part of the work that is in 8 bits. With `float16`, the rest may be in that."""
    float16: bool = False

    @property
    def memory(self) -> int:
        return self.weights + self.tensors

    def backend_on(self, slot: Slot) -> str | None:
        if not all(tag in slot.tags for tag in self.tags):
            return None
        return next((name for name in self.backends if name in slot.speeds), None)

    def speed_on(self, slot: Slot) -> float:
        """Multiplications a second, at the stage's mix of precisions."""
        gains, share = self.speed_ups_on(slot), self.int8_work / max(self.work, 1)
        floats = gains.get("float16", 1) if self.float16 else 1
        slowness = share / gains.get("int8", 1) + (1 - share) / floats
        return slot.speeds.get(self.backend_on(slot) or "", 0) / slowness

    def speed_ups_on(self, slot: Slot) -> Mapping[str, float]:
        """Over float32, for each lower precision that the slot has measured."""
        found: Mapping[str, float] = slot.board.get(SPEED_UPS, {}).get(self.backend_on(slot), {})
        return found


@immutable
class Needs:
    """A job's stages, the tags and abilities that it requires, and slots that tried and failed."""

    stages: Sequence[Need]
    tags: Sequence[str] = ()
    barred: Sequence[str] = ()
    abilities: Abilities = Abilities()

    def admits(self, slot: Slot) -> bool:
        is_equipped = set(self.tags) <= set(slot.tags) and slot.abilities.covers(self.abilities)
        return is_equipped and slot.id not in self.barred

    def to_json(self) -> str:
        return self._json

    @functools.cached_property
    def _json(self) -> str:
        stored = {**_stored(self), "stages": list(map(_as_dict, self.stages))}
        # 0.1.0 passes over a key of the job that it does not know, but not one of a stage.
        if any(tags := [stage.pop("tags") for stage in stored["stages"]]):
            stored["stage_tags"] = tags
        mixes = [(stage.pop("int8_work"), stage.pop("float16")) for stage in stored["stages"]]
        if any(map(any, mixes)):
            stored["stage_precisions"] = mixes
        for stage in stored["stages"]:
            stage["workloads"] = stage.pop("nodes")
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str) -> Self:
        found = _loaded(text)
        for stage, tags in zip(found["stages"], found.get("stage_tags", ()), strict=False):
            stage["tags"] = tuple(tags)
        for stage, mix in zip(found["stages"], found.get("stage_precisions", ()), strict=False):
            stage["int8_work"], stage["float16"] = mix
        stages = [Need(nodes=stage.pop("workloads"), **stage) for stage in found["stages"]]
        return cls(stages, found["tags"], found["barred"], found["abilities"])


@immutable
class Fleet:
    """The live slots at one moment.

    `activity` has the ledger's own fields for each slot, how many tasks are `held`, and the `job`,
    `since` and `rows` of the oldest. `silent` counts slots whose lease has lapsed but which may yet
    return, and `refused` has workers of another wire version. A fleet that `has_outdated` workers
    also has some of an earlier release, which run only the jobs that such a release stored.
    """

    slots: Sequence[Slot]
    activity: Mapping[str, Mapping[str, Any]]
    now: float
    silent: int
    refused: Mapping[str, str]
    rows_done: int
    has_outdated: bool = False

    @property
    def open(self) -> list[Slot]:
        """The slots that take new tasks, in the order in which they joined."""
        slots = [slot for slot in self.slots if "draining" not in self.activity[slot.id]]
        return sorted(slots, key=lambda slot: float(self.activity[slot.id]["joined"]))


def add_tasks(
    workers: dict[str, dict[str, Any]], name: str, tasks: int, backends: Iterable[str]
) -> None:
    """Adds to a worker's entry in the `workers` of a job's summary."""
    worker = workers.setdefault(name, {"tasks": 0, "backends": []})
    worker["tasks"] += tasks
    worker["backends"] = sorted({*worker["backends"], *backends})
