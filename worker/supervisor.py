"""Keeps one process running for each slot, since a Celery pool cannot route to one child."""

import logging
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from edgepool.ops.errors import Unsupported
from edgepool.scheduler.broker.address import Address
from edgepool.worker.board.probe import Apart, forking, opencl_devices
from edgepool.worker.settings import SlotPlan, WorkerSettings, plan_slots, usable_cores

log = logging.getLogger("edgepool")
_RESTART_SECONDS = 1
_COOL_DOWN_SECONDS = 600
"""A slot that was taken out gets another self-test after this long."""


class Post:
    """A slot's place. `fault` says why it was taken out."""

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
        self._posts = [Post(plan) for plan in _planned(workers)]
        self.is_draining = False

    @property
    def is_settled(self) -> bool:
        """Whether every slot has joined or been taken out."""
        return all(post.has_joined or post.fault for post in self._posts)

    @property
    def is_working(self) -> bool:
        return any(post.process or not post.fault for post in self._posts)

    @property
    def faults(self) -> list[str]:
        return [f"{post.plan}: {post.fault}" for post in self._posts if post.fault]

    def drain(self) -> None:
        """Lets each slot finish its task and leave."""
        self.is_draining = True
        self._posts = [post for post in self._posts if post.process]

    def step(self, also: Sequence[Any] = ()) -> bool:
        """Starts what is due and waits a moment. True if one of `also` can be read."""
        for post in self._posts:
            if post.process is None and time.monotonic() >= post.start_at:
                self._start(post)
            elif (
                post.process and self.is_draining
            ):  # Again and again: it may only just have forked.
                post.process.terminate()
        ready = wait([*also, *(post.reports for post in self._posts if post.reports)], 0.2)
        for post in list(self._posts):
            self._read_reports(post)
            if post.process and post.process.exitcode is not None:
                self._ended(post, post.process.exitcode)
        return any(source in ready for source in also)

    def _start(self, post: Post) -> None:
        from edgepool.worker.slot import run_slot

        post.reports, sender = forking.Pipe(duplex=False)
        arguments = self._address, post.plan, sender
        post.process = forking.Process(target=run_slot, args=arguments, name=str(post.plan))
        post.process.start()
        sender.close()

    def _read_reports(self, post: Post) -> None:
        try:
            while post.reports and post.reports.poll():
                post.fault = post.reports.recv()
                post.has_joined = post.fault is None
        except EOFError:
            assert post.reports is not None
            post.reports.close()
            post.reports = None

    def _ended(self, post: Post, code: int) -> None:
        self._read_reports(post)
        post.process = None
        if not (post.has_joined or post.fault):
            post.fault = f"it ended with the code {code} before it could join"
        if code == 0 or self.is_draining:
            self._posts.remove(post)
            self.drain()  # A worker leaves whole, also a slot that was not there to be told.
        elif post.fault:
            log.warning("%s is taken out: %s", post.plan, post.fault)
            post.start_at = time.monotonic() + _COOL_DOWN_SECONDS
        else:
            log.warning("%s ended with the code %d, and starts again", post.plan, code)
            post.start_at = time.monotonic() + _RESTART_SECONDS


def _planned(workers: Sequence[WorkerSettings]) -> list[SlotPlan]:
    wants_gpu = any("opencl" in (worker.backends or ["opencl"]) for worker in workers)
    listing = Apart(opencl_devices) if wants_gpu else None
    fast = _import_for_slots()
    try:
        devices = listing.result(60) if listing else []
    except Unsupported as error:
        log.warning("OpenCL cannot list its devices: %s", error)
        devices = []
    if not devices and any("opencl" in (worker.backends or ()) for worker in workers):
        log.warning("OpenCL has no device here. `edgepool doctor` says what to install.")
    plans = [plan for w in workers for plan in plan_slots(w, usable_cores(), fast, devices)]
    if not plans:
        raise Unsupported("No backend of this worker is present. Allow neon or reference.")
    return plans


def _import_for_slots() -> Sequence[int]:
    """Loads once what every slot needs, while the devices are listed. Returns the fast cores."""
    import celery.concurrency.prefork
    import celery.worker.consumer  # noqa: F401
    import kombu.transport.redis  # noqa: F401

    import edgepool.ops.neon.backend
    import edgepool.ops.reference.backend
    import edgepool.worker.slot  # noqa: F401
    from edgepool.ops.runtime.cores import fast_cores

    return fast_cores()
