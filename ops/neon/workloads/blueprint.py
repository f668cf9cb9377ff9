"""An op's kernel calls, which its twins reuse: the ops that differ from it only in constants.

A model repeats a few blocks, so most ops of a plan are twins of an earlier one.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Storage, Tensor
from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.calls import Call, Words
from edgepool.ops.neon.jit.memory import Code
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import aligned
from edgepool.ops.runtime.backend import Backend, Packed


class LaidOut(NamedTuple):
    """Calls with their arguments in memory, and the packed constants that those point into."""

    calls: list[tuple[Code, Words, int]]
    held: list[Packed[Any]]


def likeness(op: Op) -> Hashable:
    """The same for an op and its twins."""
    views = [
        (x.shape, x.strides, x.offset, x.storage.dtype, x.storage.size, x.storage.constant is None)
        for x in (*op.inputs, op.output)
    ]
    # As numbers, 0.0 and -0.0 would be equal.
    numbers = [repr((f.a, f.b)) for f in getattr(op.primitive, "activations", ())]
    return op.primitive, *views, *numbers


class Blueprint:
    """The calls that `build` makes, laid out only once a whole plan's kernels are known."""

    def __init__(
        self, builder: WorkloadBuilder, build: Callable[[WorkloadBuilder, Any], list[Call]]
    ) -> None:
        constants = [x.storage for x in builder.op.inputs if x.storage.constant is not None]
        before = [storage.reads for storage in constants]
        self.builder, self.calls = builder, build(builder, builder.op.primitive)
        self.own_bytes = aligned(max([call.scratch_bytes for call in self.calls]))
        self._read = [s for s, reads in zip(constants, before, strict=True) if s.reads != reads]

    @functools.cached_property
    def laid_out(self) -> LaidOut:
        calls = [(call.code, Words([call.arguments]), call.parts) for call in self.calls]
        return LaidOut(calls, self.builder.held)

    def for_twin(self, twin: Op, backend: Backend) -> LaidOut | None:
        """None if the calls do not suit the twin, as when they depend on a constant's values."""
        theirs: dict[Storage, Storage] = {}
        for own, other in zip(self.builder.op.inputs, twin.inputs, strict=True):
            if theirs.setdefault(own.storage, other.storage) is not other.storage:
                return None
        if any(theirs[storage] is not storage for storage in self._read) or not self._is_movable:
            return None
        held = [
            backend.packed(Tensor(theirs[x.storage], x.shape, x.strides, x.offset), form, pack)
            for x, form, pack in self.builder.packings
        ]
        pairs: list[tuple[Any, Any]] = [
            (a.value, b.value) for a, b in zip(self.builder.held, held, strict=True)
        ]
        pairs += [(a.constant, b.constant) for a, b in theirs.items() if a.constant is not None]
        pointed = self._pointed
        shifts = {id(a): address_of(b) - pointed[id(a)] for a, b in pairs if id(a) in pointed}
        calls = [(code, words.moved(shifts), parts) for code, words, parts in self.laid_out.calls]
        return LaidOut(calls, held)

    @functools.cached_property
    def _is_movable(self) -> bool:
        """Whether all that was packed is the op's own, and reaches the kernels by a pointer."""
        builder = self.builder
        own = {x.storage for x in builder.op.inputs}
        if builder.faults or not all(x.storage in own for x, _, _ in builder.packings):
            return False
        packed = {id(own.value) for own in builder.held}
        return len(self._pointed.keys() & packed) == len(builder.held)

    @functools.cached_property
    def _pointed(self) -> dict[int, int]:
        """The address of each array that the calls point into, by its id."""
        calls = self.laid_out.calls
        return {id(base): address_of(base) for _, words, _ in calls for _, base in words.arrays}
