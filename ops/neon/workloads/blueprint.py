"""An op's kernel calls, and the two ways in which other ops reuse them.

A model repeats a few blocks, so most ops of a plan are twins of an earlier one: they differ from it
only in constants. And at a new shape, most ops are products that differ from one of an earlier plan
only in their number of rows.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from edgepool.ops.compiler.primitives import FloatProduct, IntegerConvolution, Op
from edgepool.ops.compiler.tensor import Array, Storage, Tensor
from edgepool.ops.errors import RowError
from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.calls import Call, Words
from edgepool.ops.neon.jit.memory import Code
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.layout import aligned
from edgepool.ops.runtime.backend import Backend


@dataclass(eq=False, slots=True, weakref_slot=True)
class LaidOut:
    """Calls with their arguments in memory. `held` keeps alive whatever those point into.

    The scratch memory has `shared_bytes`, and then `own_bytes` for each thread.
    """

    calls: list[tuple[Code, Words, int]]
    held: Sequence[object]
    own_bytes: int
    shared_bytes: int = 0
    faults: Sequence[tuple[Array, RowError]] = ()
    resizable: Call | None = None
    """The only call, if it takes any number of rows."""

    def resized(self, op: Op) -> "LaidOut":
        """The calls for an op with the same `outline`."""
        call, ((code, words, _),) = self.resizable, self.calls
        assert call is not None
        assert call.for_rows is not None
        fields, parts, scratch = call.for_rows(math.prod(op.output.shape[:-1]))
        calls = [(code, words.changed(type(call.arguments), fields), parts)]
        return LaidOut(calls, [self], aligned(scratch))


def likeness(op: Op) -> Hashable:
    """The same for an op and its twins."""
    views = [
        (x.shape, x.strides, x.offset, x.storage.dtype, x.storage.size, x.storage.constant is None)
        for x in (*op.inputs, op.output)
    ]
    return op.primitive, *_parameters(op), *views


def outline(op: Op) -> Hashable:
    """The same for products that differ only in their numbers of rows. None for any other op."""
    if not isinstance(op.primitive, FloatProduct | IntegerConvolution):
        return None
    return op.primitive, *_parameters(op), *map(_without_rows, op.inputs), _without_rows(op.output)


def _without_rows(x: Tensor) -> Hashable:
    if x.storage.constant is None:
        return x.storage.dtype, x.offset, len(x.shape), x.shape[-1], x.strides[-2:]
    # A bias or a scale goes by its values, since each plan may compute its own.
    return x.array.tobytes() if len(x.shape) == 1 else (x.storage, x.offset, x.shape, x.strides)


def _parameters(op: Op) -> list[str]:
    """Those of the op's activations as text, since as numbers 0.0 and -0.0 would be equal."""
    return [repr((f.a, f.b)) for f in getattr(op.primitive, "activations", ())]


class Blueprint:
    """The calls that `build` makes, laid out only once a whole plan's kernels are known."""

    def __init__(
        self, builder: WorkloadBuilder, build: Callable[[WorkloadBuilder, Any], list[Call]]
    ) -> None:
        constants = [x.storage for x in builder.op.inputs if x.storage.constant is not None]
        before = [storage.reads for storage in constants]
        self.builder, self.calls = builder, build(builder, builder.op.primitive)
        self._read = [s for s, reads in zip(constants, before, strict=True) if s.reads != reads]

    @functools.cached_property
    def laid_out(self) -> LaidOut:
        calls = [(call.code, Words([call.arguments]), call.parts) for call in self.calls]
        builder, own_bytes = self.builder, aligned(max([call.scratch_bytes for call in self.calls]))
        only = self.calls[0] if len(calls) == 1 and self.calls[0].for_rows else None
        return LaidOut(calls, builder.held, own_bytes, builder.shared_bytes, builder.faults, only)

    def for_twin(self, twin: Op, backend: Backend) -> LaidOut | None:
        """None if the calls do not suit the twin, as when they depend on a constant's values."""
        theirs: dict[Storage, Storage] = {}
        for x, other in zip(self.builder.op.inputs, twin.inputs, strict=True):
            if theirs.setdefault(x.storage, other.storage) is not other.storage:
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
        own = self.laid_out
        calls = [(code, words.moved(shifts), parts) for code, words, parts in own.calls]
        return LaidOut(calls, held, own.own_bytes, own.shared_bytes, (), own.resizable)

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
