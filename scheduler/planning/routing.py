"""Which slots run which stages of a job. Pure functions."""

from collections.abc import Mapping, Sequence, Set
from typing import TypeAlias

from edgepool.scheduler.planning.fleet import Abilities, Need, Needs, Slot
from edgepool.scheduler.units import megabytes

Routes: TypeAlias = Mapping[str, Set[int]]
_LISTED_WORDS = 4
_REQUIREMENTS = {"av": "'.[video]'"}


def capable(need: Need, slots: Sequence[Slot]) -> list[Slot]:
    """`reference` is far too slow to help, so it runs a stage only where nothing else can."""
    able = [slot for slot in slots if need.backend_on(slot) and need.memory <= slot.memory]
    return [slot for slot in able if need.backend_on(slot) != "reference"] or able


def route(needs: Needs, slots: Sequence[Slot]) -> Routes:
    """A slot takes all the stages that it can run, if their weights fit it together.

    Otherwise it takes some and stays with them, so that weights do not move with every batch.
    Earlier slots choose first, so one that joins seldom moves the others' stages.
    """
    slots = [slot for slot in slots if needs.admits(slot)]
    options = [capable(need, slots) for need in needs.stages]
    routes: dict[str, set[int]] = {slot.id: set() for slot in slots}
    for stage, able in enumerate(options):
        for slot in able:
            routes[slot.id].add(stage)
    tight = [slot for slot in slots if _memory(needs, routes[slot.id]) > slot.memory]
    if tight:
        _StageAssignment(needs, options, routes).share_out(tight)
    return routes


def unmet(needs: Needs, slots: Sequence[Slot]) -> str | None:
    """Why the slots cannot run the job and how to mend that, or None if they can."""
    if not slots:
        return "The pool has no live worker. Start one with `edgepool worker --pool URL`"
    for tags in (needs.tags, *((*needs.tags, *need.tags) for need in needs.stages if need.tags)):
        if not any(map(Needs((), tags).admits, slots)):
            flags = " ".join(f"--tag {tag}" for tag in tags)
            return f"No live worker has the tag {' and '.join(tags)}. Start one with {flags}"
    candidates = [slot for slot in slots if Needs((), needs.tags).admits(slot)]
    tagged = f" tagged {', '.join(needs.tags)}" if needs.tags else ""
    if not any(slot.abilities.covers(needs.abilities) for slot in candidates):
        nearest = min(
            candidates, key=lambda slot: len(needs.abilities.words - slot.abilities.words)
        )
        return f"No live worker{tagged} can run it: {lacking(needs.abilities, nearest)}"
    admitted = [slot for slot in slots if needs.admits(slot)]
    for stage, need in enumerate(needs.stages):
        able = [slot for slot in admitted if need.backend_on(slot)]
        if not able:
            offered = sorted({name for slot in admitted for name in slot.speeds})
            return (
                f"No live worker{tagged} has {' or '.join(need.backends)}, which stage {stage} "
                f"needs; they have {', '.join(offered) or 'nothing'}. "
                f"Start one with --backends {need.backends[0]}, or change the job's --backends"
            )
        if not capable(need, able):
            cut = "was cut for other workers" if need.nodes > 1 else "cannot be cut further"
            return (
                f"Stage {stage} {cut} and needs {megabytes(need.memory)} of "
                f"memory, but no live worker{tagged} has over "
                f"{megabytes(max(slot.memory for slot in able))}. Start one with more --memory"
            )
    return None


def lacking(needed: Abilities, slot: Slot) -> str:
    """What a slot lacks of the abilities that a job needs, and how to mend that."""
    mends = []
    if words := needed.words - slot.abilities.words:
        # A descriptor that is unknown stands for its fields and choices.
        names = sorted(w for w in words if not any(w.startswith((f"{x}.", f"{x}/")) for x in words))
        mends.append(
            f"{slot.worker} does not know {', '.join(names[:_LISTED_WORDS])}, "
            "so upgrade edgepool there to this client's release"
        )
    if modules := sorted(needed.modules - slot.abilities.modules):
        mends.append(
            f"{slot.worker} lacks the library {' and '.join(modules)}, "
            f"so run `{install_command(modules)}` in its checkout and restart it"
        )
    return "; ".join(mends)


def install_command(modules: Sequence[str]) -> str:
    return "pip install " + " ".join(_REQUIREMENTS.get(module, module) for module in modules)


def _memory(needs: Needs, stages: Set[int]) -> int:
    return sum(needs.stages[stage].memory for stage in stages)


class _StageAssignment:
    """Shares stages among slots that cannot hold all of theirs at once."""

    def __init__(
        self,
        needs: Needs,
        options: Sequence[Sequence[Slot]],
        routes: dict[str, set[int]],
    ) -> None:
        self._needs, self._options = needs, options
        self._routes = routes

    def share_out(self, tight: Sequence[Slot]) -> None:
        wanted = {slot.id: self._routes[slot.id] for slot in tight}
        self._routes.update((slot.id, set()) for slot in tight)
        stages = range(len(self._options))
        for stage in sorted(stages, key=lambda stage: -self._needs.stages[stage].memory):
            if self._options[stage] and not self._speed(stage):
                self._cover(stage)
        for slot in sorted(tight, key=lambda slot: bool(self._routes[slot.id])):
            self._fill(slot, wanted[slot.id])

    def _cover(self, stage: int) -> None:
        """Gives a stage its first slot. If none has room, one swaps stages in and out."""

        def merit(slot: Slot) -> tuple[bool, float]:
            load = sum(self._needs.stages[n].work for n in {stage, *self._routes[slot.id]})
            seconds = load / self._needs.stages[stage].speed_on(slot)
            return self._fits(slot, stage), -seconds

        self._routes[max(self._options[stage], key=merit).id].add(stage)

    def _fill(self, slot: Slot, wanted: Set[int]) -> None:
        """Adds the stages that are furthest behind, while they fit."""
        for stage in sorted(wanted, key=lambda n: (-self._seconds(n), n)):
            if self._fits(slot, stage):
                self._routes[slot.id].add(stage)

    def _fits(self, slot: Slot, stage: int) -> bool:
        return _memory(self._needs, self._routes[slot.id] | {stage}) <= slot.memory

    def _speed(self, stage: int) -> float:
        holders = (slot for slot in self._options[stage] if stage in self._routes[slot.id])
        return sum(map(self._needs.stages[stage].speed_on, holders))

    def _seconds(self, stage: int) -> float:
        return self._needs.stages[stage].work / self._speed(stage)
