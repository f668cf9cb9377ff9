"""The `neon` backend: validation, its own fusions, and workloads made of kernel calls."""

import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.attention import fuse_attention
from edgepool.ops.compiler.fusion import rewrite
from edgepool.ops.compiler.narrowing import narrowed
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import RowError
from edgepool.ops.mapped import address_of
from edgepool.ops.neon.jit.arguments import Dispatch
from edgepool.ops.neon.jit.calls import Call
from edgepool.ops.neon.jit.library import allow_compilers
from edgepool.ops.neon.jit.memory import Longs
from edgepool.ops.neon.machine import instruction_set, supported
from edgepool.ops.neon.support import has_float16_kernel, makes_float16, refusal
from edgepool.ops.neon.team import Schedule, Team
from edgepool.ops.neon.workloads import (
    attention,
    bytewise,
    chunking,
    copying,
    elementwise,
    gemm,
    indexing,
    photos,
    pooling,
    reduction,
    trees,
)
from edgepool.ops.neon.workloads.blueprint import Blueprint, LaidOut, likeness, outline
from edgepool.ops.neon.workloads.bottleneck import Bottleneck, bottleneck, fuse_bottleneck
from edgepool.ops.neon.workloads.builder import WorkloadBuilder
from edgepool.ops.neon.workloads.convolution import convolution
from edgepool.ops.neon.workloads.joined import (
    JoinedConvolution,
    joined_convolution,
    read_pieces_in_place,
)
from edgepool.ops.neon.workloads.stem import gather_strides
from edgepool.ops.neon.workloads.winograd_tiles import price_memory, within_budget
from edgepool.ops.runtime.backend import Backend, Buffer, Workload
from edgepool.ops.runtime.cores import default_threads
from edgepool.ops.runtime.host import HostBackend

_CALLS: dict[type[p.Primitive], Callable[[WorkloadBuilder, Any], list[Call]]] = {
    p.Elementwise: elementwise.elementwise,
    p.Copy: copying.copy,
    p.Convolution: convolution,
    p.IntegerConvolution: convolution,
    p.MatMul: gemm.matmul,
    p.Pooling: pooling.pooling,
    **dict.fromkeys(
        (p.Reduce, p.ArgReduce, p.Softmax, p.UnitLength, p.Standardise), reduction.along_axis
    ),
    p.Accumulate: reduction.accumulate,
    p.Gather: indexing.gather,
    p.Scatter: indexing.scatter,
    p.Resample: indexing.resample,
    p.TopK: indexing.top_k,
    p.Suppress: indexing.suppress,
    p.Trees: trees.trees,
    p.Attention: attention.attention,
    Bottleneck: bottleneck,
    bytewise.Bytewise: bytewise.bytewise,
    bytewise.FusedIntegerConvolution: convolution,
    JoinedConvolution: joined_convolution,
}
_PAGE_BYTES, _OVERREAD_BYTES = 4096, 32


class NeonBackend(HostBackend):
    name = "neon"

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        self.team = Team(threads or default_threads())
        self.resizer = functools.partial(photos.resized, Team(1).run_call)
        self._resizable = weakref.WeakValueDictionary[Hashable, LaidOut]()
        allow_compilers(self.team.threads)

    @classmethod
    def is_present(cls) -> bool:
        return bool(supported())

    @staticmethod
    def validate(op: Op) -> str | None:
        return refusal(op) if type(op.primitive) in _CALLS else f"it has no {op.kind} kernel"

    @property
    def has_float16(self) -> bool:
        return instruction_set().has_float16

    def takes_float16(self, op: Op) -> bool:
        return isinstance(op.primitive, Bottleneck) or has_float16_kernel(op)

    def fuse(self, plan: Plan) -> Plan:
        return self._fuse_convolutions(fuse_attention(plan))

    def fuse_in_float16(self, plan: Plan, kept: Collection[str]) -> Plan:
        return self._fuse_convolutions(narrowed(fuse_attention(plan), self.takes_float16, kept))

    def _fuse_convolutions(self, plan: Plan) -> Plan:
        plan = plan if self.frugal else gather_strides(price_memory(plan))
        plan = within_budget(plan, self.may_grow) if self.may_grow else plan
        plan = rewrite(plan, [bytewise.as_table, bytewise.as_sum, bytewise.fuse_pass])
        return read_pieces_in_place(rewrite(plan, [fuse_bottleneck]))

    def batch_rows(self, plan: Plan) -> int:
        return chunking.batch_rows(plan, self.team.threads)

    def head_ops(self, plan: Plan) -> int:
        return chunking.head_ops(plan)

    def per_thread_backends(self) -> Sequence[Backend]:
        backends = [copy.copy(self) for _ in range(self.team.threads)]
        for backend in backends:
            backend.team = Team(1)
        return backends if len(backends) > 1 else ()

    def side_by_side(self, works: Sequence[Callable[[], None]]) -> None:
        self.team.side_by_side(works)

    def workload(self, op: Op) -> Workload:
        return _NeonWorkload(self, op, self._blueprint(op).laid_out)

    def create_all(self, ops: Sequence[Op]) -> list[Workload]:
        """Resizes an earlier plan's products, and builds the other ops once for all twins."""
        keys = [(outline(op), self.team.threads) for op in ops]
        made: dict[int, LaidOut] = {}
        twins: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, (op, key) in enumerate(zip(ops, keys, strict=True)):
            if key[0] and (earlier := self._resizable.get(key)):
                made[place] = earlier.resized(op)
            else:
                twins[likeness(op)].append(place)
        # None is laid out before all are built, so that the missing kernels compile side by side.
        blueprints = [self._blueprint(self.checked(ops[first])) for first, *_ in twins.values()]
        for blueprint, (first, *others) in zip(blueprints, twins.values(), strict=True):
            made[first] = blueprint.laid_out
            for place in others:
                twin = blueprint.for_twin(ops[place], self)
                made[place] = twin or self._blueprint(ops[place]).laid_out
        self._resizable.update((keys[at], own) for at, own in made.items() if own.resizable)
        return [_NeonWorkload(self, op, made[place]) for place, op in enumerate(ops)]

    def _blueprint(self, op: Op) -> Blueprint:
        builder = WorkloadBuilder(self, op, self.team.threads, self.team.run_call)
        return Blueprint(builder, _CALLS[type(op.primitive)])

    def sequence(self, workloads: Sequence[Workload]) -> Callable[[], None]:
        own = [workload for workload in workloads if isinstance(workload, _NeonWorkload)]
        schedule = Schedule(
            [dispatch for workload in own for dispatch in workload.dispatches()], self.team.threads
        )
        return lambda: self.team.run(schedule, own[0].scratch_address) if own else None

    def wrap(self, array: Array) -> Buffer | None:
        """Products read past their last byte, so bytes that end near a page's end are copied."""
        room = -(address_of(array) + array.nbytes) % _PAGE_BYTES
        return None if array.itemsize == 1 and room < _OVERREAD_BYTES else super().wrap(array)


class _NeonWorkload(Workload):
    def __init__(self, backend: NeonBackend, op: Op, laid_out: LaidOut) -> None:
        super().__init__(backend, op)
        self._team, self._laid_out = backend.team, laid_out
        self.scratch_bytes = laid_out.shared_bytes + laid_out.own_bytes * backend.team.threads
        self.scratch_address = 0
        self.can_fail = bool(laid_out.faults)
        self.can_overflow = makes_float16(op)
        self._overflow = np.zeros(1, np.int64) if self.can_overflow else None
        self._schedule: Schedule | None = None

    def dispatches(self) -> list[Dispatch]:
        own, flag = self._laid_out, Longs(self._overflow)
        return [
            Dispatch(code, words.address, parts, own.shared_bytes, own.own_bytes, flag)
            for code, words, parts in own.calls
        ]

    def attach(
        self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None
    ) -> None:
        addresses = [b.address if b else 0 for b in (*inputs, output, scratch)]
        for _, words, _ in self._laid_out.calls:
            words.attach(addresses)
        self.scratch_address = addresses[-1]

    def launch(self) -> None:
        self._schedule = self._schedule or Schedule(self.dispatches(), self._team.threads)
        self._team.run(self._schedule, self.scratch_address)

    def fault(self) -> RowError | None:
        raised = None
        for flag, error in self._laid_out.faults:
            if flag[0]:
                raised, flag[0] = error, 0
        return raised

    def overflowed(self) -> bool:
        if self._overflow is None or not self._overflow[0]:
            return False
        self._overflow[0] = 0
        return True
