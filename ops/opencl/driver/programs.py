"""Builds programs, and keeps their binaries on disk by device and driver."""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path
from typing import Literal

import pyopencl as cl

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.errors import BuildError, DeviceError
from edgepool.ops.multiples import ceil_div
from edgepool.ops.opencl.codegen.launch import Launch
from edgepool.ops.opencl.codegen.source import source
from edgepool.ops.opencl.driver.device import OpenCLDevice
from edgepool.ops.opencl.driver.pacing import Command


class Programs:
    def __init__(self, device: OpenCLDevice) -> None:
        self._device = device
        self._built: dict[str, cl.Program] = {}
        self._refused: dict[str, str] = {}
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if device.handle.platform.name == "rusticl":
            self._options.append("-DRUSTICL")
        if "cl_arm_integer_dot_product_int8" in device.handle.extensions.split():
            self._options.append("-DLISTS_ARM_DOT")
        forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "")
        self._identity = f"{device.identity}, {' '.join(self._options)} {forced}"

    def entry_name(self, kind: Literal["binaries", "tuning", "verdicts"], key: str) -> Path:
        """An entry of the cache, in a folder for this device, driver and build options."""
        folder, entry = (hashlib.sha256(x.encode()).hexdigest()[:32] for x in (self._identity, key))
        return Path("opencl", folder, kind, entry)

    def command(self, launch: Launch) -> Command | None:
        """A kernel of its own for the launch, or None if its groups are too large for the device.

        The limit depends on the registers that the kernel needs, so only a built one knows it.
        """
        if (text := source(launch)) in self._refused:
            raise BuildError(self._refused[text])
        try:
            with self._device.reporting(f"build the kernel of {launch.files[-1]}"):
                kernel = cl.Kernel(self._program(text), "run")
                limit = kernel.get_work_group_info(
                    cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device.handle
                )
        except DeviceError as error:
            self._refused[text] = str(error)
            raise BuildError(str(error)) from None
        group = min(launch.group, limit)
        if launch.local_bytes and group < launch.group:
            return None
        return Command(kernel, ceil_div(launch.items, group), group, launch.is_steady)

    def _program(self, text: str) -> cl.Program:
        if text not in self._built:
            name = self.entry_name("binaries", text)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                self._built[text] = self._load(name) or self._compile(text, name)
        return self._built[text]

    def _load(self, name: Path) -> cl.Program | None:
        if binary := read_entry(name):
            with contextlib.suppress(cl.Error):  # A driver may change without saying so.
                program = cl.Program(self._device.context, [self._device.handle], [binary])
                program.build(self._options)
                return program
        return None

    def _compile(self, text: str, name: Path) -> cl.Program:
        program = cl.Program(self._device.context, text)
        # PYOPENCL_NO_CACHE comes too late if the user's program imported PyOpenCL first.
        program.build(self._options, cache_dir=False)  # type: ignore[arg-type]
        (binary,) = program.binaries
        write_entry(name, binary)
        return program
