"""A graph at fixed shapes: steps in order."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from edgepool.ops.primitives import Step
from edgepool.ops.tensor import Storage, Tensor


@dataclass(frozen=True, eq=False)
class Plan:
    """Inputs and outputs are dense. An output may be a constant, an input or another output."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    steps: tuple[Step, ...]

    def with_steps(self, steps: Iterable[Step]) -> Plan:
        return replace(self, steps=tuple(steps))

    def pruned(self) -> Plan:
        """Without steps whose output nothing reads."""
        needed = {tensor.storage for tensor in self.outputs.values()}
        kept = []
        for step in reversed(self.steps):
            if step.output.storage in needed:
                kept.append(step)
                needed.update(tensor.storage for tensor in step.inputs)
        return self.with_steps(reversed(kept))

    def cut(self, count: int) -> tuple[Plan, Plan]:
        """The first `count` steps, and the rest, which takes their outputs."""
        first, rest = self.steps[:count], self.steps[count:]
        made = {step.output.storage for step in rest}
        read = [*(x for step in rest for x in step.inputs), *self.outputs.values()]
        storages = dict.fromkeys(
            x.storage for x in read if not x.is_constant and x.storage not in made
        )
        crossing = {str(i): Tensor(s, (s.size,), (1,)) for i, s in enumerate(storages)}
        return Plan(self.inputs, crossing, first), Plan(crossing, self.outputs, rest)

    def readers(self) -> Counter[Storage]:
        """How many steps read each storage. Being an output counts as one more."""
        counts = Counter({tensor.storage for tensor in self.outputs.values()})
        for step in self.steps:
            counts.update({tensor.storage for tensor in step.inputs})
        return counts

    @functools.cached_property
    def working_bytes(self) -> int:
        """The most memory that one step reads and writes, constants aside."""
        touched = ({x.storage for x in (*step.inputs, step.output)} for step in self.steps)
        return max(
            (sum(s.nbytes for s in some if s.constant is None) for some in touched), default=0
        )

    @functools.cached_property
    def multiplications(self) -> int:
        return sum(step.multiplications for step in self.steps)
