"""Builds programs, and keeps their binaries on disk by device and driver."""

import contextlib
import os
import warnings

import pyopencl as cl

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.opencl.codegen.launch import Launch, pieces
from edgepool.ops.opencl.codegen.source import source
from edgepool.ops.opencl.driver.cache_keys import entry_name
from edgepool.ops.opencl.driver.device import OpenCLDevice
from edgepool.ops.opencl.driver.pacing import Command


class Programs:
    def __init__(self, device: OpenCLDevice) -> None:
        self._device = device
        self._built: dict[str, cl.Program] = {}
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if device.handle.platform.name == "rusticl":
            self._options.append("-DRUSTICL")
        if "cl_arm_integer_dot_product_int8" in device.handle.extensions.split():
            self._options.append("-DARM_DOT")
        forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "")
        self.identity = f"{device.identity}, {' '.join(self._options)} {forced}"

    def command(self, launch: Launch) -> Command | None:
        """A kernel of its own for the launch, or None if its groups are too large for the device.

        The limit depends on the registers that the kernel needs, so only a built one knows it.
        """
        with self._device.reporting(f"build the kernel of {launch.files[-1]}"):
            kernel = cl.Kernel(self._program(source(launch)), "run")
            limit = kernel.get_work_group_info(
                cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device.handle
            )
        group = min(launch.group, limit)
        if launch.local_bytes and group < launch.group:
            return None
        return Command(kernel, pieces(launch.items, group), group, launch.is_steady)

    def _program(self, text: str) -> cl.Program:
        if text not in self._built:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                self._built[text] = self._load(text) or self._compile(text)
        return self._built[text]

    def _load(self, text: str) -> cl.Program | None:
        device = self._device
        if binary := read_entry(entry_name("binaries", self.identity, text)):
            with contextlib.suppress(cl.Error):  # A driver may change without saying so.
                program = cl.Program(device.context, [device.handle], [binary])
                program.build(self._options)
                return program
        return None

    def _compile(self, text: str) -> cl.Program:
        program = cl.Program(self._device.context, text)
        program.build(self._options)
        (binary,) = program.binaries
        write_entry(entry_name("binaries", self.identity, text), binary)
        return program
