"""Lists the devices of this machine's OpenCL platforms, and picks one."""

import os
from typing import NamedTuple

import pyopencl as cl

from edgepool.ops.errors import Unsupported

CHOICE = "EDGEPOOL_OPENCL_DEVICE"


class DeviceInfo(NamedTuple):
    """`number` is what to put in EDGEPOOL_OPENCL_DEVICE. `memory` is in bytes."""

    number: int
    name: str
    driver: str
    is_gpu: bool
    memory: int


def list_devices() -> list[DeviceInfo]:
    """Every usable device, GPUs first. A process that has asked must not fork and then use one."""
    return [_describe(number, device) for number, device in enumerate(_devices())]


def chosen_device() -> tuple[cl.Device, DeviceInfo]:
    """The device that EDGEPOOL_OPENCL_DEVICE names, or else the first."""
    devices = _devices()
    if not devices:
        raise Unsupported(
            "The opencl backend finds no OpenCL device on this machine. Install the GPU's driver "
            "(or pocl-opencl-icd, which runs on the CPU), or use the neon backend."
        )
    choices = {str(number): device for number, device in enumerate(devices)}
    choice = os.environ.get(CHOICE) or "0"
    if choice not in choices:
        listed = ", ".join(f"{number} for {device.name}" for number, device in choices.items())
        raise Unsupported(f"There is no OpenCL device {choice!r}. Set {CHOICE} to {listed}.")
    return choices[choice], _describe(int(choice), choices[choice])


def _devices() -> list[cl.Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # This is how the loader says that no driver is installed.
        return []
    # A driver that is registered twice gives the same devices twice.
    found = dict.fromkeys(device for platform in platforms for device in _usable(platform))
    return sorted(found, key=lambda device: not _is_gpu(device))


def _usable(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [d for d in platform.get_devices() if d.available and d.compiler_available]
    except cl.Error:  # A driver without its hardware must not hide the other drivers.
        return []


def _is_gpu(device: cl.Device) -> bool:
    # A simulator claims to be of every type.
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU


def _describe(number: int, device: cl.Device) -> DeviceInfo:
    driver = f"{device.platform.name} {device.driver_version}"
    return DeviceInfo(number, device.name.strip(), driver, _is_gpu(device), device.global_mem_size)
