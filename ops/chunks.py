"""Puts any number of rows through a plan, in chunks of the size that suits the backend."""

from __future__ import annotations

from collections.abc import Mapping

from edgepool.ops.arena import Arena
from edgepool.ops.backend import Profiler
from edgepool.ops.batching import batched, most_rows
from edgepool.ops.plan import Plan
from edgepool.ops.program import Program
from edgepool.ops.recent import Recent
from edgepool.ops.tensor import Array, TensorInfo

CACHED_BATCH_SIZES = 4


class Chunked:
    """Takes the plan for one row, and keeps a program for each number of rows met lately."""

    def __init__(self, plan: Plan, arena: Arena, head: Chunked | None = None) -> None:
        self.plan = plan
        self.arena = arena
        self.head = head
        self._batch_rows = 0
        self._programs: Recent[Program] = Recent(CACHED_BATCH_SIZES)

    @classmethod
    def of(cls, plan: Plan, arena: Arena) -> Chunked:
        """Gives the plan's first steps smaller chunks of their own, if the backend asks for it."""
        if not (steps := arena.backend.head_steps(plan)):
            return cls(plan, arena)
        head, tail = plan.cut(steps)
        return cls(tail, arena, cls(head, arena))

    @property
    def batch_rows(self) -> int:
        if not self._batch_rows:
            self._batch_rows = min(self.arena.backend.batch_rows(self.plan), most_rows(self.plan))
        return self._batch_rows

    def program(self, rows: int) -> Program:
        return self._programs.get(
            rows, lambda: Program(batched(self.plan, rows) if rows > 1 else self.plan, self.arena)
        )

    def map(
        self, inputs: Mapping[str, Array], rows: int, profiler: Profiler | None
    ) -> dict[str, Array]:
        outputs = {
            n: self.arena.result(TensorInfo(x.dtype, (rows, *x.shape)))
            for n, x in self.plan.outputs.items()
        }
        parts = -(-rows // self.batch_rows) if rows > 1 else 1
        size = -(-rows // parts)
        batches = []
        for start in range(0, rows, size):
            # The last part reaches back a little if that saves making a program of its own.
            spare = start + size - rows
            start -= spare if 0 < spare <= rows // 32 else 0
            part = slice(start, start + size)
            given = {name: inputs[name][part] for name in (self.head or self).plan.inputs}
            batches.append((part, min(size, rows - start), given))
        for index, (part, count, given) in enumerate(batches, 1):
            upcoming = batches[index][2] if index < len(batches) else None
            given = self.head.map(given, count, profiler) if self.head else given
            wanted = {name: x[part] for name, x in outputs.items()}
            self.program(count).run(given, wanted, profiler, upcoming)
        return outputs
