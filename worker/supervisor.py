"""Keeps one process running for each slot."""

import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from edgepool.ops.errors import Unsupported
from edgepool.ops.limits import cpu_quota
from edgepool.scheduler.broker.address import Address
from edgepool.worker.board.probe import ForkedCall, forking, opencl_devices
from edgepool.worker.log import log
from edgepool.worker.settings import SlotPlan, WorkerSettings, plan_slots, usable_cores

_RESTART_SECONDS = 1
_COOL_DOWN_SECONDS = 600
"""A slot that was taken out gets another self-test after this long."""


class SlotProcess:
    """A slot's process, across its restarts. `fault` says why it was taken out."""

    def __init__(self, plan: SlotPlan) -> None:
        self.plan = plan
        self.process: BaseProcess | None = None
        self.reports: Connection | None = None
        self.start_at = 0.0
        self.has_joined = False
        self.fault: str | None = None


class Supervisor:
    def __init__(self, address: Address, workers: Sequence[WorkerSettings]) -> None:
        self._address = address
        self._slots = [SlotProcess(plan) for plan in _planned(workers)]
        self.is_draining = False

    @property
    def is_settled(self) -> bool:
        """Whether every slot has joined or been taken out."""
        return all(slot.has_joined or slot.fault for slot in self._slots)

    @property
    def is_working(self) -> bool:
        return any(slot.process or not slot.fault for slot in self._slots)

    @property
    def faults(self) -> list[str]:
        return [f"{slot.plan}: {slot.fault}" for slot in self._slots if slot.fault]

    def drain(self) -> None:
        """Lets each slot finish its task and leave."""
        self.is_draining = True
        self._slots = [slot for slot in self._slots if slot.process]

    def tick(self, also: Sequence[Any] = ()) -> bool:
        """Starts or stops slots, and waits a moment. True if one of `also` is readable."""
        for slot in self._slots:
            if slot.process is None and time.monotonic() >= slot.start_at:
                self._start(slot)
            elif slot.process and self.is_draining:
                # The signal is repeated, since a process that has just forked may miss it.
                slot.process.terminate()
        ready = wait([*also, *(slot.reports for slot in self._slots if slot.reports)], 0.2)
        for slot in list(self._slots):
            self._read_reports(slot)
            if slot.process and slot.process.exitcode is not None:
                self._ended(slot, slot.process.exitcode)
        return any(source in ready for source in also)

    def _start(self, slot: SlotProcess) -> None:
        from edgepool.worker.slot import run_slot

        slot.reports, sender = forking.Pipe(duplex=False)
        arguments = self._address, slot.plan, sender
        slot.process = forking.Process(target=run_slot, args=arguments, name=str(slot.plan))
        slot.process.start()
        sender.close()

    def _read_reports(self, slot: SlotProcess) -> None:
        try:
            while slot.reports and slot.reports.poll():
                slot.fault = slot.reports.recv()
                slot.has_joined = slot.fault is None
        except EOFError:
            assert slot.reports is not None
            slot.reports.close()
            slot.reports = None

    def _ended(self, slot: SlotProcess, code: int) -> None:
        self._read_reports(slot)
        slot.process = None
        if not (slot.has_joined or slot.fault):
            slot.fault = f"it ended with the code {code} before it could join"
        if code == 0 or self.is_draining:
            self._slots.remove(slot)
            self.drain()  # Slots that were out of the pool when it was drained must stop too.
        elif slot.fault:
            log.warning("%s is taken out: %s", slot.plan, slot.fault)
            slot.start_at = time.monotonic() + _COOL_DOWN_SECONDS
        else:
            log.warning("%s ended with the code %d, and starts again", slot.plan, code)
            slot.start_at = time.monotonic() + _RESTART_SECONDS


def _planned(workers: Sequence[WorkerSettings]) -> list[SlotPlan]:
    wants_gpu = any("opencl" in (worker.backends or ["opencl"]) for worker in workers)
    listing = ForkedCall(opencl_devices) if wants_gpu else None
    fast = _import_for_slots()
    try:
        devices = listing.result(60) if listing else []
    except Unsupported as error:
        log.warning("OpenCL cannot list its devices: %s", error)
        devices = []
    if not devices and any("opencl" in (worker.backends or ()) for worker in workers):
        log.warning("OpenCL has no device here. `edgepool doctor` says what to install.")
    board = usable_cores(), fast, devices, cpu_quota()
    plans = [plan for worker in workers for plan in plan_slots(worker, *board)]
    if not plans:
        raise Unsupported("No backend of this worker is present. Allow neon or reference.")
    return plans


def _import_for_slots() -> Sequence[int]:
    """Loads once what every slot needs, while the devices are listed. Returns the fast cores."""
    import celery.concurrency.thread
    import celery.worker.consumer  # noqa: F401
    import kombu.transport.redis  # noqa: F401

    import edgepool.ops.neon.backend
    import edgepool.ops.reference.backend
    import edgepool.worker.slot  # noqa: F401
    from edgepool.ops.runtime.cores import fast_cores

    return fast_cores()
