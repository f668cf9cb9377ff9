"""The backend for OpenCL devices. Until one is opened, nothing here touches a driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from edgepool.ops.compiler.attention import fuse_attention
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.opencl.selftest import self_test
from edgepool.ops.opencl.support import refusal
from edgepool.ops.opencl.tuner import Tuner
from edgepool.ops.opencl.workload import OpenCLWorkload
from edgepool.ops.runtime.backend import BYTE, Backend, Buffer, Workload

_BYTES_PER_UNIT = 2**23
"""About how much of one op's tensors it takes to keep a compute unit busy."""
_MOST_ROWS = 1024


class OpenCLBackend(Backend):
    name = "opencl"

    def __init__(self, threads: int | None = None) -> None:
        from edgepool.ops.opencl.driver.device import Device
        from edgepool.ops.opencl.driver.programs import Programs

        super().__init__(threads)
        self.device = Device()
        self.programs = Programs(self.device)
        self._tuner = Tuner(self.device.hardware)
        self._staging: Buffer | None = None
        self._staged: list[tuple[Array, Buffer]] = []
        self_test(self)

    @staticmethod
    def validate(op: Op) -> str | None:
        return refusal(op)

    @classmethod
    def is_present(cls) -> bool:
        """A CPU device does not count, since it would compete with `neon` for the same cores."""
        from edgepool.ops.opencl.driver.discovery import list_devices

        return any(device.is_gpu for device in list_devices())

    def fuse(self, plan: Plan) -> Plan:
        return fuse_attention(plan)

    def batch_rows(self, plan: Plan) -> int:
        hardware = self.device.hardware
        room = min(max(hardware.units, 4) * _BYTES_PER_UNIT, hardware.allocation_limit // 8)
        rows = max(1, min(room // max(plan.working_bytes, 1), 16 * hardware.units, _MOST_ROWS))
        return 1 << (rows.bit_length() - 1)

    def workload(self, op: Op) -> Workload:
        return self._tuner.workload(self, op)

    def sequence(self, workloads: Sequence[Workload]) -> Callable[[], None]:
        commands = [c for w in workloads if isinstance(w, OpenCLWorkload) for c in w.commands]
        return lambda: self.device.launch(commands)

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(self, self.device.allocate(nbytes), BYTE, nbytes)

    def prefetch(self, arrays: Iterable[Array]) -> None:
        dense = [array for array in arrays if array.flags.c_contiguous and array.size]
        nbytes = sum(array.nbytes for array in dense)
        self._staged = []
        if self._staging is None or self._staging.nbytes < nbytes:
            self._staging = self.allocate(nbytes)
        offset = 0
        for array in dense:
            self.device.upload(self._staging.memory, offset, array)
            self._staged.append((array, self._staging.part(offset, BYTE, array.nbytes)))
            offset += array.nbytes

    def write(self, buffer: Buffer, array: Array) -> None:
        staged = next((part for known, part in self._staged if known is array), None)
        self._staged = [entry for entry in self._staged if entry[1] is not staged]
        self.device.finish()
        if staged is None:
            self.device.upload(buffer.memory, buffer.offset, array)
        else:
            self.device.copy(
                buffer.memory, buffer.offset, staged.memory, staged.offset, staged.nbytes
            )
            self.device.finish()  # The next prefetch will overwrite what was staged.

    def read(self, buffer: Buffer, array: Array) -> None:
        self.device.download(buffer.memory, buffer.offset, array)

    def finish(self) -> None:
        self.device.finish()
