"""What a worker finds out about its board.

Whatever opens a backend runs in a process of its own: a driver may crash or hang, and a process
that has listed OpenCL devices cannot fork.
"""

import multiprocessing
import os
import platform
import signal
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from edgepool.ops.errors import Error, Unsupported
from edgepool.ops.limits import machine_memory
from edgepool.ops.runtime.registry import Backends
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.planning.fleet import BASIC_SPEED, SPEED_UPS
from edgepool.scheduler.processes import die_with_parent
from edgepool.worker.board.selftest import checked_speed, speed_ups
from edgepool.worker.settings import ListedDevice, SlotPlan, usable_cores

T = TypeVar("T")
forking = multiprocessing.get_context("fork")

_PROBE_SECONDS = 900
"""With an empty cache a self-test compiles kernels, which takes a small board minutes."""
_ECHO_BYTES = 2**19


class ForkedCall(Generic[T]):
    """Calls a function in a forked process."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._receiver, sender = forking.Pipe(duplex=False)
        self._process = forking.Process(target=self._answer, args=(function, sender))
        self._process.start()
        sender.close()

    @staticmethod
    def _answer(function: Callable[[], T], sender: Connection) -> None:
        die_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            sender.send((function(), None))
        except Exception as error:
            sender.send((None, str(error) if isinstance(error, Error) else repr(error)))

    def result(self, seconds: float) -> T:
        """Raises `Unsupported` if the function raised, crashed or hung."""
        value: T
        try:
            if not self._receiver.poll(seconds):
                raise Unsupported(f"it did not answer within {seconds:.0f} s")
            value, problem = self._receiver.recv()
        except EOFError:
            raise Unsupported("it crashed its process") from None
        finally:
            self._process.kill()
            self._process.join()
            self._receiver.close()
        if problem:
            raise Unsupported(problem)
        return value


def opencl_devices() -> list[ListedDevice]:
    from edgepool.ops.opencl.driver.platforms import list_devices

    return [ListedDevice(d.number, d.name, d.is_gpu, d.memory) for d in list_devices()]


def measured_speed(backend: str, threads: int = 1, device: int | None = None) -> float:
    """Raises `Unsupported` if the backend does not work here."""
    if backend == "reference":
        return BASIC_SPEED
    return _measured(checked_speed, backend, threads, device)


def _speed_ups(backend: str, threads: int, device: int | None) -> dict[str, float]:
    """They only steer routing, so a backend on which they cannot be measured has none."""
    try:
        return {} if backend == "reference" else _measured(speed_ups, backend, threads, device)
    except Unsupported:
        return {}


def _measured(
    test: Callable[[str, Backends], T], backend: str, threads: int, device: int | None
) -> T:
    def measure() -> T:
        choose_device(device)
        return test(backend, Backends(threads))

    return ForkedCall(measure).result(_PROBE_SECONDS)


def choose_device(device: int | None) -> None:
    if device is not None:
        os.environ["EDGEPOOL_OPENCL_DEVICE"] = str(device)


def measure_link(link: Link) -> tuple[float, float]:
    """The seconds of a round trip to Redis, and the bytes a second."""

    def fastest(payload: bytes, tries: int) -> float:
        times = []
        for _ in range(tries):
            start = time.perf_counter()
            link.command("ECHO", payload)
            times.append(time.perf_counter() - start)
        return min(times)

    return fastest(b"", 3), 2 * _ECHO_BYTES / fastest(bytes(_ECHO_BYTES), 2)


def describe_board(plan: SlotPlan, backends: Sequence[str]) -> dict[str, Any]:
    """A private pool's client is on this machine, and times each precision on its own model."""
    from edgepool.ops.neon.machine import instruction_set

    try:
        instructions = instruction_set().name
    except Unsupported:
        instructions = None
    timed = () if plan.worker.is_private else backends
    return {
        SPEED_UPS: {name: _speed_ups(name, plan.threads, plan.device) for name in timed},
        "machine": platform.machine(),
        "instruction_set": instructions,
        "cores": len(usable_cores()),
        "total_memory": machine_memory(),
        "version": version("edgepool"),
        "pid": os.getppid(),
    }
