"""Checks a board and its link to a pool. Each diagnosis that is not `ok` comes with its mend."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from edgepool.ops import wire
from edgepool.ops.cache import cache_folder
from edgepool.ops.errors import Refused, Unsupported
from edgepool.ops.immutable import immutable
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.runtime.cores import default_threads, fast_cores
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.broker.server import checked_program
from edgepool.scheduler.ledger.pool import risks
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.planning.routing import install_command
from edgepool.scheduler.units import megabytes
from edgepool.worker.board.abilities import AbilityProbe
from edgepool.worker.board.probe import (
    ForkedCall,
    measure_link,
    measured_speed,
    opencl_devices,
)
from edgepool.worker.board.sensors import vitals
from edgepool.worker.settings import ListedDevice, available_memory, default_memory, usable_cores

_LEAST_MEMORY = 400 * 2**20
_LEAST_DISK = 200 * 2**20
_SLOW_ROUND_TRIP = 0.02
_SLOW_LINK = 5e6
_DRIVERS = {
    "mali0": "Install your board vendor's libmali with OpenCL, and name it in "
    "/etc/OpenCL/vendors/mali.icd.",
    "dri/renderD128": "For a Mali on Panfrost or an Adreno, install mesa-opencl-icd and set "
    "RUSTICL_ENABLE=panfrost or freedreno. A Raspberry Pi's GPU has no usable OpenCL.",
}


@immutable
class Diagnosis:
    check: str
    state: Literal["ok", "warning", "problem"]
    detail: str
    mend: str | None = None


def examine(url: str | None) -> Iterator[Diagnosis]:
    names = ("edgepool", "numpy", "numba", "pyopencl", "celery")
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    python = platform.python_version()
    yield Diagnosis("versions", "ok", f"{versions}, Python {python}, wire version {wire.VERSION}")
    yield _cpu()
    yield from _opencl()
    yield from _decoders()
    yield from (_memory(), _heat(), _cache(), _redis_program())
    if url:
        yield from _pool(url)


def _cpu() -> Diagnosis:
    try:
        name = instruction_set().name
    except Unsupported as error:
        return Diagnosis("cpu", "problem", platform.machine(), str(error))
    cores = f"{name}, {len(fast_cores())} fast cores of {len(usable_cores())}"
    try:
        speed = measured_speed("neon", threads=default_threads())
    except Unsupported as error:
        mend = "Delete the cache and try again; if it stays, report it."
        return Diagnosis("cpu", "problem", f"{cores}; neon fails its self-test: {error}", mend)
    return Diagnosis("cpu", "ok", f"{cores}; neon {_passes(speed)}")


def _opencl() -> Iterator[Diagnosis]:
    try:
        devices = ForkedCall(opencl_devices).result(60)
    except Unsupported as error:
        mend = "Remove the broken driver's file from /etc/OpenCL/vendors."
        yield Diagnosis("opencl", "warning", f"Listing the devices failed: {error}", mend)
        return
    yield from map(_device, devices)
    if not any(device.is_gpu for device in devices):
        yield missing_gpu(Path("/dev"))


def _device(device: ListedDevice) -> Diagnosis:
    if not device.is_gpu:
        return Diagnosis("opencl", "ok", f"{device.name} is the CPU, and is used only if asked for")
    try:
        speed = measured_speed("opencl", device=device.index)
    except Unsupported as error:
        mend = "Update its driver. Until then workers leave it out."
        return Diagnosis("opencl", "warning", f"{device.name} fails its self-test: {error}", mend)
    return Diagnosis("opencl", "ok", f"{device.name} {_passes(speed)}")


def missing_gpu(devices: Path) -> Diagnosis:
    """Why OpenCL lists no GPU, going by the kernel's device files."""
    for name, mend in _DRIVERS.items():
        if (path := devices / name).exists():
            if not os.access(path, os.R_OK | os.W_OK):
                mend = f"Join its group: sudo usermod -aG {path.group()} $USER, and log in again."
            return Diagnosis("opencl", "warning", f"There is {path}, but OpenCL lists no GPU", mend)
    mend = "If the board has one, install its kernel driver and its OpenCL driver."
    return Diagnosis("opencl", "warning", "No GPU was found, so workers use the CPU alone", mend)


def _decoders() -> Iterator[Diagnosis]:
    probe = AbilityProbe()
    loaded = probe.result().modules
    for module in sorted(probe.known.modules):
        if module in loaded:
            yield Diagnosis("decoders", "ok", f"{module} loads")
        else:
            detail = f"{module} does not load, so jobs that need it go to other boards"
            yield Diagnosis("decoders", "warning", detail, f"Run {install_command([module])}.")


def _passes(speed: float) -> str:
    return f"passes its self-test at {speed / 1e9:.1f} billion multiplications a second"


def _memory() -> Diagnosis:
    free = available_memory()
    detail = f"{megabytes(free)} free; a worker's budget would be {megabytes(default_memory())}"
    if free < _LEAST_MEMORY:
        return Diagnosis("memory", "warning", detail, "Stop other programs, such as the desktop.")
    return Diagnosis("memory", "ok", detail)


def _heat() -> Diagnosis:
    now = vitals()
    detail = "no sensor" if now["temperature"] is None else f"{now['temperature']:.0f} C"
    if now["throttled"]:
        return Diagnosis(
            "heat", "warning", f"{detail}, throttled", "Check cooling, power supply and power mode."
        )
    return Diagnosis("heat", "ok", detail)


def _cache() -> Diagnosis:
    folder = cache_folder()
    mend = "Point EDGEPOOL_CACHE at a writable folder with room, or each start compiles anew."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Diagnosis("cache", "problem", f"Cannot write to {folder}: {error.strerror}", mend)
    free = shutil.disk_usage(folder).free
    detail = f"{folder}, {megabytes(free)} free"
    if free < _LEAST_DISK:
        return Diagnosis("cache", "warning", detail, mend)
    return Diagnosis("cache", "ok", detail)


def _redis_program() -> Diagnosis:
    try:
        return Diagnosis("redis", "ok", checked_program())
    except Refused as error:
        return Diagnosis("redis", "warning", "Only `broker` and `--workers` need it", str(error))


def _pool(url: str) -> Iterator[Diagnosis]:
    try:
        with closing(Link(Address.of(url))) as link:
            warnings, fleet = risks(link), read_fleet(link)
            delay, bandwidth = measure_link(link)
    except Refused as error:
        cause, _, mend = str(error).partition(". ")
        yield Diagnosis("pool", "problem", cause, mend)
        return
    detail = f"{link.address}: {delay * 1e3:.2f} ms a round trip, {bandwidth / 1e6:,.0f} MB/s"
    if delay > _SLOW_ROUND_TRIP or bandwidth < _SLOW_LINK:
        yield Diagnosis("link", "warning", detail, "Use Ethernet, and send photos as files.")
    else:
        yield Diagnosis("link", "ok", detail)
    for warning in warnings:
        yield Diagnosis("pool", "warning", *warning.rsplit(". ", 1))
    others = {s.worker for s in fleet.slots if s.board["version"] != version("edgepool")}
    if differing := sorted(others | set(fleet.refused)):
        detail = f"These workers run another release: {', '.join(differing)}"
        yield Diagnosis("pool", "warning", detail, "Install the same release on every board.")
