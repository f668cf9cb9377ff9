"""The queues that a job's stages go to, and the slots that serve each. Pure functions."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from edgepool.ops import wire
from edgepool.ops.immutable import immutable
from edgepool.scheduler.planning.fleet import BESIDE_A_GPU, WORTH_A_CPU, Need, Needs, Slot
from edgepool.scheduler.planning.routing import capable, route

_GRAIN_BYTES = 2**18
"""Memory is named in whole multiples of this, so that small models share a queue."""
_LONGEST_LABEL = 60


@immutable
class Capability:
    """What a slot must have to take a queue's tasks.

    `needs` has one stage, unless the queue is one `stage` of a model that is spread over slots.
    One that was read keeps its `text`, which names the queue and may have a later release's keys.
    """

    needs: Needs
    stage: int = 0
    text: str = ""

    @functools.cached_property
    def queue(self) -> str:
        """A name to read, and then a hash of all that it leaves out."""
        need = self.needs.stages[self.stage]
        words = *need.backends, *sorted(self.needs.abilities.modules), *self.needs.tags, *need.tags
        label = re.sub(r"[^a-zA-Z0-9+-]", "_", "+".join(words))[:_LONGEST_LABEL]
        digest = hashlib.sha256(self.to_json().encode()).hexdigest()[:12]
        return f"v{wire.VERSION}.{label}.{need.memory >> 20}MB.{digest}"

    def is_served_by(self, slot: Slot, fleet: Callable[[], Sequence[Slot]]) -> bool:
        """Only `reference`, a spread model and cores beside a GPU depend on the `fleet`."""
        need = self.needs.stages[self.stage]
        if not (self.needs.admits(slot) and capable(need, [slot])):
            return False
        if len(self.needs.stages) == 1 and self._is_left_to_a_gpu(slot, fleet):
            return False
        if len(self.needs.stages) == 1 and need.backend_on(slot) != "reference":
            return True
        return self.stage in route(self.needs, fleet()).get(slot.id, ())

    def _is_left_to_a_gpu(self, slot: Slot, fleet: Callable[[], Sequence[Slot]]) -> bool:
        """Cores that are far slower than their own worker's GPU do more good decoding for it."""
        if not slot.board.get(BESIDE_A_GPU):
            return False
        (need,) = self.needs.stages
        own = [x for x in fleet() if x.worker == slot.worker and x.device and self.needs.admits(x)]
        return any(need.speed_on(slot) < WORTH_A_CPU * need.speed_on(x) for x in capable(need, own))

    def to_json(self) -> str:
        return self.text or f"[{self.needs.to_json()}, {self.stage}]"

    @classmethod
    def from_json(cls, text: str) -> Self:
        needs, stage = json.loads(text)
        return cls(Needs.from_json(json.dumps(needs)), stage, text)


def capabilities(needs: Needs, slots: Sequence[Slot]) -> list[Capability]:
    """One for each stage. They are shared with other jobs unless a slot cannot hold all of its."""

    def is_tight(slot: Slot) -> bool:
        return sum(need.memory for need in needs.stages if capable(need, [slot])) > slot.memory

    if len(needs.stages) > 1 and any(map(is_tight, filter(needs.admits, slots))):
        return [Capability(needs, stage) for stage in range(len(needs.stages))]
    plain = (
        Need(need.backends, need.memory - need.memory % _GRAIN_BYTES, tags=need.tags)
        for need in needs.stages
    )
    return [Capability(replace(needs, stages=[need])) for need in plain]
