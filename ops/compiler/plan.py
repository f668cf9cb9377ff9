"""A graph at fixed shapes: ops in order."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Storage, Tensor
from edgepool.ops.immutable import immutable


@immutable(eq=False)
class Plan:
    """Inputs and outputs are dense. An output may be a constant, an input or another output."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    ops: tuple[Op, ...]
    is_narrowed: bool = False
    """Whether it computes in float16 what the graph gives in float32, so that overflow is wrong."""

    def with_ops(self, ops: Iterable[Op]) -> Plan:
        return Plan(self.inputs, self.outputs, tuple(ops), self.is_narrowed)

    def pruned(self) -> Plan:
        """Drops the ops whose output nothing reads."""
        needed = {tensor.storage for tensor in self.outputs.values()}
        kept = []
        for op in reversed(self.ops):
            if op.output.storage in needed:
                kept.append(op)
                needed.update([tensor.storage for tensor in op.inputs])
        return self.with_ops(reversed(kept))

    def cut(self, count: int) -> tuple[Plan, Plan]:
        """The first `count` ops, and the rest, which takes their outputs."""
        first, rest = self.ops[:count], self.ops[count:]
        made = {op.output.storage for op in rest}
        read = [*(x for op in rest for x in op.inputs), *self.outputs.values()]
        storages = dict.fromkeys(
            x.storage for x in read if not x.is_constant and x.storage not in made
        )
        crossing = {str(i): s.whole for i, s in enumerate(storages)}
        return replace(self, outputs=crossing, ops=first), replace(self, inputs=crossing, ops=rest)

    def readers(self) -> defaultdict[Storage, int]:
        """How many ops read each storage. Being an output counts as one more."""
        read = [
            {x.storage for x in xs}
            for xs in (self.outputs.values(), *[op.inputs for op in self.ops])
        ]
        return defaultdict(int, Counter(itertools.chain.from_iterable(read)))

    @functools.cached_property
    def working_bytes(self) -> int:
        """The most memory that one op reads and writes, constants aside."""
        touched = ({x.storage for x in (*op.inputs, op.output)} for op in self.ops)
        return max(
            (sum(s.nbytes for s in some if s.constant is None) for some in touched), default=0
        )

    @functools.cached_property
    def multiplications(self) -> int:
        return sum(op.multiplications for op in self.ops)
