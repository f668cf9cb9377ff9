"""What a user chooses about a worker, and the slots that follow from it."""

import os
import resource
from collections.abc import Sequence
from dataclasses import replace

import psutil

from edgepool.ops.errors import InputError
from edgepool.ops.immutable import immutable
from edgepool.ops.limits import machine_memory
from edgepool.ops.rows.team import THREADS_A_GIL
from edgepool.ops.runtime.registry import NAMES
from edgepool.scheduler.options import LABEL_RULE, is_label

_SHARE_OF_FREE_MEMORY = 0.4
"""The rest is for the unpacked weights that a new shape needs, and for the processes themselves."""
_NICENESS_BESIDE_A_GPU = 15
"""The cores decode for a GPU first, and compute in the time that this leaves."""
_DECODER_BYTES = 40 * 2**20
"""A decoding process has 20 MB of its own, and beside that a photo and its part of a batch."""
_LONGEST_TIMEOUT = 10**6


@immutable
class WorkerSettings:
    """`backends` is None for all that are present.

    `share` is this worker's number, from 0, and how many workers the machine's cores are dealt to.
    A worker that `is_private` runs in its client's own environment. With `events`, it tells
    Celery's monitors of its tasks.
    """

    name: str
    memory: int
    backends: tuple[str, ...] | None = None
    tags: tuple[str, ...] = ()
    threads: int | None = None
    task_timeout: float = 60
    share: tuple[int, int] = (0, 1)
    is_private: bool = False
    events: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.task_timeout <= _LONGEST_TIMEOUT:
            raise InputError(
                f"--task-timeout is 1 to {_LONGEST_TIMEOUT:,} seconds, not {self.task_timeout}."
            )
        for text in (self.name, *self.tags):
            if not is_label(text):
                raise InputError(f"A name or tag is {LABEL_RULE}, not {text!r}.")


@immutable
class SlotPlan:
    """A slot before it is probed. It is pinned to `cores`, if any, or drives an OpenCL `device`.

    A GPU's `threads` decode for it.
    """

    worker: WorkerSettings
    kind: str
    backends: tuple[str, ...]
    threads: int = 1
    cores: tuple[int, ...] = ()
    device: int | None = None
    device_name: str = ""
    memory: int = 0
    niceness: int = 0

    def __str__(self) -> str:
        return f"{self.worker.name}/{self.kind}"


@immutable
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
    quota: int | None = None,
) -> list[SlotPlan]:
    """One slot for the fast cores, one for the slow, and one for each GPU. They share the budget.

    OpenCL on the CPU would compete with `neon`, so it gets a slot only when it is asked for.
    `quota` is how many cores' worth of CPU time the worker may take.
    """
    names = worker.backends or NAMES
    on_cpu = tuple(name for name in names if name != "opencl")
    plans = _cpu_slots(worker, on_cpu, cores, fast, quota) if on_cpu else []
    gpus = [device for device in devices if device.is_gpu]
    chosen = (gpus or devices[:1] if worker.backends else gpus) if "opencl" in names else []
    share = worker.memory // max(len(plans) + len(chosen), 1)
    niceness = _NICENESS_BESIDE_A_GPU if any(device.is_gpu for device in chosen) else 0
    plans = [replace(plan, memory=share, niceness=niceness) for plan in plans]
    decoders = _cpu_slots(worker, on_cpu, cores, fast, quota)[0].threads
    for gpu in chosen:
        threads = max(decoders // len(chosen), 1) if gpu.is_gpu else 1
        threads, left = _decoding(threads, share)
        on_device = SlotPlan(worker, f"gpu{gpu.index}", ("opencl",), memory=min(left, gpu.memory))
        plans.append(replace(on_device, device=gpu.index, device_name=gpu.name, threads=threads))
    return plans


def _decoding(threads: int, budget: int) -> tuple[int, int]:
    """The threads that decode for a GPU, and what they leave of its slot's budget.

    More than `THREADS_A_GIL` each have a process, and those may take half of the budget.
    """
    processes = min(threads, budget // 2 // _DECODER_BYTES)
    if processes > THREADS_A_GIL:
        return processes, budget - processes * _DECODER_BYTES
    return min(threads, THREADS_A_GIL), budget


def _cpu_slots(
    worker: WorkerSettings,
    backends: tuple[str, ...],
    cores: Sequence[int],
    fast: Sequence[int],
    quota: int | None,
) -> list[SlotPlan]:
    slow = tuple(core for core in cores if core not in fast)
    big = tuple(fast) if slow else ()
    if threads := worker.threads:
        return [SlotPlan(worker, "cpu", backends, threads, big if threads <= len(fast) else ())]
    best_first = [*fast, *slow][:quota]
    number, count = worker.share
    dealt = best_first[number % len(best_first) :: count]
    on_fast = sum(core in fast for core in dealt)
    if not on_fast:
        return [SlotPlan(worker, "cpu", backends, len(dealt), slow)]
    plans = [SlotPlan(worker, "cpu", backends, on_fast, big)]
    if len(dealt) > on_fast and "neon" in backends:
        plans.append(SlotPlan(worker, "little", ("neon",), len(dealt) - on_fast, slow))
    return plans


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def available_memory() -> int:
    """The bytes that this process could still take."""
    available = min(psutil.virtual_memory().available, machine_memory())
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        available = min(available, max(address_space - psutil.Process().memory_info().vms, 0))
    return available


def default_memory() -> int:
    return int(_SHARE_OF_FREE_MEMORY * available_memory())
