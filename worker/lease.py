"""Renews a slot's lease and reports its failed tasks. The slot's parent process does this, since
a kernel or a compilation may block the child for longer than a lease lasts."""

import contextlib
import math
import time
from dataclasses import replace

from billiard.exceptions import TimeLimitExceeded, WorkerLostError

from edgepool.ops.errors import DeviceError, Unsupported
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import (
    POOL_FAULTS,
    Denied,
    JobGone,
    OutOfMemory,
    PoolFull,
    RedisFault,
    Unavailable,
)
from edgepool.scheduler.ledger import slots
from edgepool.scheduler.ledger.jobs import reroute
from edgepool.scheduler.ledger.status import read_fleet, read_status
from edgepool.scheduler.planning.fleet import Slot
from edgepool.scheduler.planning.routing import unmet
from edgepool.worker.board.sensors import vitals
from edgepool.worker.log import log
from edgepool.worker.settings import SlotPlan

_TIMEOUT_SECONDS = 2
_MOST_DOUBTS = 3


class Lease:
    """`is_over` says that the slot should stop, and `fault` why, unless it was drained."""

    def __init__(self, address: Address, slot: Slot, plan: SlotPlan) -> None:
        self.draining = False
        self.is_over = False
        self.fault: str | None = None
        self._link = Link(address, _TIMEOUT_SECONDS)
        self._slot, self._plan = slot, plan
        self._is_away, self._away_at = False, -math.inf
        self._last_crash: str | None = None

    def beat(self, working: bool) -> None:
        try:
            self._beat(working)
        except Unavailable as error:
            if not self._is_away:
                log.warning("%s", error)
            self._is_away, self._away_at = True, time.monotonic()
            self.is_over |= self.draining
        except (Denied, RedisFault) as error:
            self._end(str(error))
        else:
            if self._is_away:
                log.warning("the pool answers again")
            self._is_away = False

    def leave(self) -> None:
        with contextlib.suppress(*POOL_FAULTS):  # Then the lease lapses by itself.
            slots.leave(self._link, self._slot.id)
            if self.fault:
                slots.report_taken_out(self._link, self._slot.worker, self._slot.kind, self.fault)

    def task_failed(self, ticket: str, error: BaseException) -> None:
        """Reports the failure. If Redis is away, a later beat gives the task back unblamed."""
        if isinstance(error, TimeLimitExceeded) and self._was_away_within(float(error.args[0])):
            return  # The task may have been waiting for Redis, so its rows are not blamed.
        reason = self._reason(error)
        log.warning("a task failed: %s", reason)
        with contextlib.suppress(*POOL_FAULTS, JobGone):
            if isinstance(error, PoolFull):
                slots.report_full(self._link, self._slot.id, ticket)
            elif not isinstance(error, (Unavailable, Denied)):
                self._judge(ticket, error, reason)
        if isinstance(error, DeviceError):
            self._end(reason)

    def _was_away_within(self, seconds: float) -> bool:
        return time.monotonic() - self._away_at < seconds

    def _beat(self, working: bool) -> None:
        def renew() -> slots.Standing:
            return slots.beat(self._link, self._slot.id, working, self.draining, vitals())

        standing = renew()
        if standing.state == "unknown" and not working and not self.draining:
            slots.join(self._link, self._slot, self._plan.worker.task_timeout)
            backends = ", ".join(self._slot.speeds)
            log.info("joined the pool at %s with %s", self._link.address, backends)
            standing = renew()
        self.draining |= standing.state in ("draining", "drained")
        self.is_over |= self.draining and standing.state in ("drained", "unknown")
        if standing.doubts >= _MOST_DOUBTS and self._last_crash:
            self._end(
                f"it failed {standing.doubts} tasks that other boards then ran, and finished none. "
                f"The last time, {self._last_crash}"
            )
        if standing.stale_jobs:
            fleet = read_fleet(self._link)
            for job in standing.stale_jobs:
                reroute(self._link, job, fleet)

    def _judge(self, ticket: str, error: BaseException, reason: str) -> None:
        """Blames the rows, unless the fault may well be this slot's."""
        is_fatal = isinstance(error, (WorkerLostError, TimeLimitExceeded))
        is_mine = isinstance(error, (DeviceError, Unsupported))
        is_suspect = is_mine or (is_fatal and self._plan.device is not None)
        if not (is_suspect and self._pass_on(ticket, reason, must=is_mine)):
            lacked_memory = isinstance(error, OutOfMemory) or _was_killed(error)
            # A board that is only too small for one job stays, for the others.
            self._last_crash = None if isinstance(error, OutOfMemory) else reason
            slots.blame(self._link, self._slot.id, ticket, reason, lacked_memory)
        elif is_fatal:
            self._end(reason)

    def _pass_on(self, ticket: str, reason: str, must: bool) -> bool:
        """Leaves the job to other slots. False if this slot is to go on with it.

        If no other can run the job and this one `must` give it up, the job fails.
        """
        fleet = read_fleet(self._link)
        held = fleet.activity.get(self._slot.id, {})
        if held.get("ticket") != ticket:
            return True
        needs = read_status(self._link, held["job"]).needs
        needs = replace(needs, barred=[*needs.barred, self._slot.id])
        if unmet(needs, fleet.open) is None:
            slots.decline(self._link, self._slot.id, ticket, needs)
            reroute(self._link, held["job"], read_fleet(self._link))
            return True
        if must:
            slots.fail_job(self._link, held["job"], f"No other worker can run it, and {reason}")
        return must

    def _reason(self, error: BaseException) -> str:
        if isinstance(error, TimeLimitExceeded):
            cause = f"it hung, and was stopped after {float(error.args[0]):.0f} s"
        elif _was_killed(error):
            cause = "its process was killed with SIGKILL, as when the board runs out of memory"
        elif isinstance(error, WorkerLostError):
            how = str(error).removeprefix("Worker exited prematurely: ").partition(" Job:")[0]
            cause = f"it crashed its process with {how}"
        else:
            cause = str(error)
        return f"on {self._plan}, {cause}".encode(errors="replace").decode()

    def _end(self, fault: str) -> None:
        self.is_over, self.fault = True, fault


def _was_killed(error: BaseException) -> bool:
    return isinstance(error, WorkerLostError) and "SIGKILL" in str(error)
