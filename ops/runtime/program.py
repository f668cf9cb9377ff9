"""A plan's workloads, created on a backend and bound to an arena."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.tensor import Array, Storage, Tensor
from edgepool.ops.errors import Overflow, RowError
from edgepool.ops.runtime.arena import Arena, lay_out
from edgepool.ops.runtime.backend import BYTE, Buffer, Profiler, Workload
from edgepool.ops.runtime.host import HostBackend, elements

_BORROWED_BYTES = 2**18
"""From this size, rebinding to the caller's array costs less than copying it."""

_Views = list[tuple[str, Array]]


class Program:
    def __init__(self, plan: Plan, arena: Arena) -> None:
        self.plan = plan
        self.backend = arena.backend
        self.workloads = self.backend.create_all(plan.ops)
        self._arena = arena
        self._offsets, self._tensor_bytes = lay_out(plan)
        self._scratch_bytes = max((w.scratch_bytes for w in self.workloads), default=0)
        self._launch = self.backend.sequence(self.workloads)
        self._fallible = [workload for workload in self.workloads if workload.can_fail]
        self._narrow = [w for w in self.workloads if w.can_overflow and plan.is_narrowed]
        self._memory: Buffer | None = None
        self._views: tuple[_Views, _Views] | None = None
        self.buffers: dict[Storage, Buffer] = {}

    @property
    def nbytes(self) -> int:
        return self._tensor_bytes + self._scratch_bytes

    @functools.cached_property
    def _users(self) -> dict[Storage, list[Workload]]:
        """The workloads that touch each input and output."""
        ports = *self.plan.inputs.values(), *self.plan.outputs.values()
        users: dict[Storage, list[Workload]] = {x.storage: [] for x in ports}
        for workload in self.workloads:
            for x in (*workload.op.inputs, workload.op.output):
                if x.storage in users:
                    users[x.storage].append(workload)
        return users

    @property
    def is_small(self) -> bool:
        """Whether its inputs and outputs are few bytes in this process's memory, as for `call`."""
        ports = *self.plan.inputs.values(), *self.plan.outputs.values()
        is_here = isinstance(self.backend, HostBackend)
        return is_here and all(x.storage.nbytes < _BORROWED_BYTES for x in ports)

    def bind(self) -> None:
        """Makes sure that the workloads use the arena's present memory."""
        memory = self._arena.reserve(self.nbytes)
        if memory is self._memory:
            return
        self.buffers = {s: memory.part(at, s.dtype, s.size) for s, at in self._offsets.items()}
        self._scratch = memory.part(self._tensor_bytes, BYTE, self._scratch_bytes)
        for workload in self.workloads:
            self._lend(workload, self.buffers)
        self._views, self._memory = None, memory

    def launch(self) -> None:
        """Starts every workload on what is in the buffers."""
        self._launch()

    def call(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """`run` in the fewest steps, for a program that `is_small`."""
        if self._views is None or self._memory is not self._arena.buffer:
            self.bind()
            self._views = self._viewed(self.plan.inputs), self._viewed(self.plan.outputs)
        given, results = self._views
        for name, view in given:
            view[...] = inputs[name]
        self._launch()
        if self._fallible or self._narrow:
            self._check()
        return {name: view.copy() for name, view in results}

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        profiler: Profiler | None,
        upcoming: Mapping[str, Array] | None = None,
    ) -> None:
        """Fills `outputs`, which are dense. Each array has the size that the plan gives it.

        `upcoming` are the inputs of the next run, which a device may take in meanwhile.
        """
        self.bind()
        borrowed: dict[Storage, Buffer] = {}
        for name, tensor in self.plan.inputs.items():
            array = np.ascontiguousarray(inputs[name])
            if not self._borrow(tensor.storage, array, borrowed):
                self.backend.write(self.buffers[tensor.storage], array)
        given = {tensor.storage for tensor in self.plan.inputs.values()}
        unread = []
        for name, tensor in self.plan.outputs.items():
            storage, array = tensor.storage, outputs[name]
            if tensor.is_constant:
                array[...] = tensor.array
            elif storage in given or not self._borrow(storage, array, borrowed):
                unread.append((storage, array))
        buffers = self.buffers | borrowed if borrowed else self.buffers
        rebound = {workload for storage in borrowed for workload in self._users[storage]}
        try:
            for workload in rebound:
                self._lend(workload, buffers)
            self._execute(profiler)
            if upcoming:
                self.backend.prefetch(upcoming.values())
            for storage, array in unread:
                self.backend.read(buffers[storage], array)
        finally:
            self.backend.finish()
            for workload in rebound:  # Otherwise they would keep the caller's arrays alive.
                self._lend(workload, self.buffers)
        self._check()

    def _viewed(self, ports: Mapping[str, Tensor]) -> _Views:
        return [
            (name, x.array if x.is_constant else x.over(elements(self.buffers[x.storage])))
            for name, x in ports.items()
        ]

    def _execute(self, profiler: Profiler | None) -> None:
        if profiler is None:
            self._launch()
        else:
            try:
                for workload in self.workloads:
                    workload.execute(profiler)
            except RowError:
                self._check()  # An overflow may have been the cause.
                raise

    def _check(self) -> None:
        try:
            if overflowed := [workload.id for workload in self._narrow if workload.overflowed()]:
                raise Overflow(f"{overflowed[0]}: a value is too large for float16")
            for workload in self._fallible:
                workload.check()
        except BaseException:
            for workload in self._fallible:  # A flag left set would fail the next run.
                workload.fault()
            raise

    def _borrow(self, storage: Storage, array: Array, borrowed: dict[Storage, Buffer]) -> bool:
        worthwhile = array.nbytes >= _BORROWED_BYTES and storage not in borrowed
        buffer = self.backend.wrap(array) if worthwhile else None
        if buffer is not None:
            borrowed[storage] = buffer
        return buffer is not None

    def _lend(self, workload: Workload, buffers: Mapping[Storage, Buffer]) -> None:
        op = workload.op
        inputs = [buffers.get(tensor.storage) for tensor in op.inputs]
        workload.lend(inputs, buffers[op.output.storage], self._scratch)
