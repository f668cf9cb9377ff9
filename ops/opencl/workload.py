"""An op as kernels on the device, with their arguments set once for each binding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgepool.ops.compiler.evaluation import index_error
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.errors import BindingError, RowError
from edgepool.ops.opencl.codegen.launch import Constant, Variant
from edgepool.ops.opencl.codegen.source import packed_numbers, pointers
from edgepool.ops.opencl.memory import DeviceBackend
from edgepool.ops.opencl.workloads.indexing import indexed_length
from edgepool.ops.runtime.backend import Buffer, Packed, Workload

if TYPE_CHECKING:
    from edgepool.ops.opencl.driver.pacing import Command

_VECTOR_BYTES = 32
"""The largest vector that a kernel takes to be aligned."""


def create(backend: DeviceBackend, op: Op, variant: Variant) -> OpenCLWorkload | None:
    """None if the device turns out not to take the variant's work-groups."""
    commands = list(filter(None, map(backend.programs.command, variant.launches)))
    if len(commands) < len(variant.launches):
        return None
    kind = OpenCLWorkload if indexed_length(op) is None else IndexingWorkload
    return kind(backend, op, variant, commands)


class OpenCLWorkload(Workload):
    def __init__(
        self, backend: DeviceBackend, op: Op, variant: Variant, commands: list[Command]
    ) -> None:
        super().__init__(backend, op)
        self.variant = variant
        self.commands = commands
        self.scratch_bytes = variant.scratch_bytes
        self._device = backend.device
        self._constants = {
            id(pointer): self._on_device(pointer.place)
            for launch in variant.launches
            for pointer in pointers(launch).values()
            if isinstance(pointer.place, Constant)
        }
        self._flag: Any = None
        self.can_overflow = any("overflow" in launch.arguments for launch in variant.launches)
        self._overflow = backend.overflow_flag() if self.can_overflow else None
        self._overflowed = backend.overflowed

    def attach(
        self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None
    ) -> None:
        lent: dict[object, Buffer | None] = {"output": output, "scratch": scratch}
        lent.update([*enumerate(inputs), ("overflow", self._overflow)])
        if any(buffer and buffer.offset % _VECTOR_BYTES for buffer in lent.values()):
            raise BindingError(f"{self.id} needs buffers at multiples of {_VECTOR_BYTES} bytes")
        places = {place: (x.memory, x.offset) for place, x in lent.items() if x is not None}
        places["fault"] = self._flag, 0
        with self._device.reporting(f"bind {self.id}"):
            for launch, command in zip(self.variant.launches, self.commands, strict=True):
                starts = {}
                for index, (name, pointer) in enumerate(pointers(launch).items()):
                    packed = self._constants.get(id(pointer))
                    memory, offset = (packed.value, 0) if packed else places[pointer.place]
                    starts[name] = offset + pointer.offset * pointer.dtype.itemsize
                    command.kernel.set_arg(index, memory)
                command.kernel.set_arg(len(starts), packed_numbers(launch, starts))

    def launch(self) -> None:
        self._device.launch(self.commands)

    def overflowed(self) -> bool:
        return self._overflowed()

    def _on_device(self, constant: Constant) -> Packed[Any]:
        def pack(values: Any) -> Any:
            return self._device.holding(constant.pack(values))

        return self.backend.packed(constant.tensor, constant.form, pack)


class IndexingWorkload(OpenCLWorkload):
    """Its kernel raises a flag on meeting an index that is out of range."""

    def __init__(
        self, backend: DeviceBackend, op: Op, variant: Variant, commands: list[Command]
    ) -> None:
        super().__init__(backend, op, variant, commands)
        self._flag = self._device.holding(np.zeros(1, np.int32))

    def fault(self) -> RowError | None:
        flag = np.zeros(1, np.int32)
        self._device.download(self._flag, 0, flag)
        if not flag[0]:
            return None
        self._device.upload(self._flag, 0, np.zeros_like(flag))
        return index_error(indexed_length(self.op) or 0)
