"""The backend for OpenCL devices. Until one is opened, nothing here touches a driver."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Sequence

from edgepool.ops.compiler.attention import fuse_attention
from edgepool.ops.compiler.plan import Plan
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.opencl.memory import DeviceBackend
from edgepool.ops.opencl.support import has_float16_kernel, refusal
from edgepool.ops.opencl.tuner import Tuner
from edgepool.ops.opencl.workload import OpenCLWorkload
from edgepool.ops.runtime.backend import Workload

_BYTES_PER_UNIT = 2**23
"""About how much of one op's tensors it takes to keep a compute unit busy."""
_MOST_ROWS = 1024
_GPU_FILES = [f"/dev/{x}*" for x in ("dri/render", "mali", "kgsl", "nvidia", "galcore", "dxg")]


class OpenCLBackend(DeviceBackend):
    name = "opencl"
    pads_chunks = True

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(threads)
        hardware = self.device.hardware
        self._tuner = Tuner(hardware)
        self.filling_work = hardware.units * (1e9 if self.device.shares_memory else 8e9)

    @staticmethod
    def validate(op: Op) -> str | None:
        return refusal(op)

    @classmethod
    def is_present(cls) -> bool:
        """A CPU device does not count, since it would compete with `neon` for the same cores."""
        if "OCL_ICD_VENDORS" not in os.environ and not any(map(glob.glob, _GPU_FILES)):
            return False  # Loading a driver only to ask is slow.
        from edgepool.ops.opencl.driver.platforms import list_devices

        return any(device.is_gpu for device in list_devices())

    @property
    def has_float16(self) -> bool:
        return self.device.hardware.has_float16

    def takes_float16(self, op: Op) -> bool:
        return has_float16_kernel(op)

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
