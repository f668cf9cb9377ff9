"""What a user chooses about a worker, and the slots that follow from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from edgepool.ops.errors import InputError
from edgepool.scheduler.broker.server import machine_memory

_SHARE_OF_FREE_MEMORY = 0.4
"""The rest is for the unpacked weights that a new shape needs, and for the processes themselves."""


@dataclass(frozen=True)
class WorkerSettings:
    """`backends` is None for all that are present. `keeps_models` stores them on disk."""

    name: str
    memory: int
    backends: tuple[str, ...] | None = None
    tags: tuple[str, ...] = ()
    threads: int | None = None
    task_timeout: float = 60
    keeps_models: bool = True

    def __post_init__(self) -> None:
        for text in (self.name, *self.tags):
            if not (text.strip() and text.isprintable() and len(text) <= 100):
                raise InputError(f"A name or tag is 1 to 100 printable characters, not {text!r}.")


@dataclass(frozen=True)
class SlotPlan:
    """A slot before it is probed. It is pinned to `cores`, if any, or drives an OpenCL `device`."""

    worker: WorkerSettings
    kind: str
    backends: tuple[str, ...]
    threads: int = 1
    cores: tuple[int, ...] = ()
    device: int | None = None
    device_name: str = ""
    memory: int = 0

    def __str__(self) -> str:
        return f"{self.worker.name}/{self.kind}"


@dataclass(frozen=True)
class ListedDevice:
    index: int
    name: str
    is_gpu: bool
    memory: int


def plan_slots(
    worker: WorkerSettings,
    cores: Sequence[int],
    fast: Sequence[int],
    devices: Sequence[ListedDevice],
) -> list[SlotPlan]:
    """One slot for the fast cores, one for the slow, and one for each GPU. They share the budget.

    OpenCL on the CPU would compete with `neon`, so it gets a slot only when it is asked for.
    """
    names = worker.backends or ("neon", "opencl", "reference")
    on_cpu = tuple(name for name in names if name != "opencl")
    slow = tuple(core for core in cores if core not in fast)
    plans = []
    if on_cpu and slow and "neon" in on_cpu and not worker.threads:
        plans.append(SlotPlan(worker, "cpu", on_cpu, len(fast), tuple(fast)))
        plans.append(SlotPlan(worker, "little", ("neon",), len(slow), slow))
    elif on_cpu:
        threads = worker.threads or len(fast)
        pinned = tuple(fast) if slow and threads <= len(fast) else ()
        plans.append(SlotPlan(worker, "cpu", on_cpu, threads, pinned))
    gpus = [device for device in devices if device.is_gpu]
    chosen = (gpus or devices[:1] if worker.backends else gpus) if "opencl" in names else []
    share = worker.memory // max(len(plans) + len(chosen), 1)
    plans = [replace(plan, memory=share) for plan in plans]
    for gpu in chosen:
        on_device = SlotPlan(worker, f"gpu{gpu.index}", ("opencl",), memory=min(share, gpu.memory))
        plans.append(replace(on_device, device=gpu.index, device_name=gpu.name))
    return plans


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_memory() -> int:
    return int(_SHARE_OF_FREE_MEMORY * min(psutil.virtual_memory().available, machine_memory()))
