"""Renews a slot's lease and reports its failed tasks. The slot's parent process does this, since
a kernel or a compilation may block the child for longer than a lease lasts."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import POOL_FAULTS, Denied, RedisFault, Unavailable
from edgepool.scheduler.ledger import chores, jobs, slots, tasks
from edgepool.scheduler.ledger.absences import forget_absences, note_taken_out
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.ledger.tasks import Held
from edgepool.scheduler.planning.blame import HOPELESS, MOST_DOUBTS, Failure, sentence
from edgepool.scheduler.planning.fleet import Fleet, Slot
from edgepool.scheduler.planning.routing import route, unmet
from edgepool.worker.board.sensors import vitals
from edgepool.worker.log import log
from edgepool.worker.settings import SlotPlan

_TIMEOUT_SECONDS = 3


class Lease:
    """`is_over` says that the slot should stop, and `fault` why, unless it was drained.

    A slot `is_sound` if its last task passed.
    """

    def __init__(self, address: Address, slot: Slot, plan: SlotPlan) -> None:
        self.draining = self.is_over = self.is_sound = False
        self.fault: str | None = None
        self._link = Link(address, _TIMEOUT_SECONDS)
        self._slot, self._plan = slot, plan
        self._is_away = False
        self._last_crash: str | None = None
        self._doubts = self._forgiven = 0

    def beat(self) -> None:
        try:
            self._beat()
        except Unavailable as error:
            if not self._is_away:
                log.warning("%s", error)
            self._is_away = True
            self.is_over |= self.draining
        except (Denied, RedisFault) as error:
            self.end(str(error))
        else:
            if self._is_away:
                log.warning("the pool answers again")
            self._is_away = False

    def end(self, fault: str) -> None:
        self.is_over, self.fault = True, fault

    def leave(self) -> None:
        with contextlib.suppress(*POOL_FAULTS):  # Then the lease lapses by itself.
            slots.remove(self._link, self._slot.id)
            if self.fault:
                note_taken_out(self._link, self._slot.worker, self._slot.kind, self.fault)
            else:
                forget_absences(self._link, self._slot.worker)

    def tasks_failed(self, tickets: Sequence[str], failure: Failure) -> None:
        """If Redis is away, the tasks are given back later, unblamed.

        A process that died between two computations is blamed on a task that it was preparing.
        """
        reason = f"on {self._plan}, {failure.cause}".encode(errors="replace").decode()
        log.warning("a task failed: %s", reason)
        was_sound, self.is_sound = self.is_sound, False
        self._forgiven = self._doubts if was_sound else self._forgiven
        with contextlib.suppress(*POOL_FAULTS):
            for ticket in tickets or chores.beat(self._link, self._slot.id, vitals()).tickets[:1]:
                if held := tasks.read_held(self._link, self._slot.id, ticket):
                    self._judge(ticket, held, failure._replace(cause=reason), was_sound)
        if failure.kind == "device":
            self.end(reason)

    def _beat(self) -> None:
        standing = chores.beat(self._link, self._slot.id, vitals())
        if not standing.is_known and not self.draining:
            slots.join(self._link, self._slot, vitals())
            backends = ", ".join(self._slot.speeds)
            log.info("joined the pool at %s with %s", self._link.address, backends)
        if self.draining and standing.is_known and not standing.is_draining:
            slots.drain(self._link, self._slot.id)
        else:
            self.draining |= standing.is_draining
            self.is_over |= self.draining and not standing.tickets
        self._doubts = standing.doubts
        self._forgiven = self._doubts if self.is_sound else min(self._forgiven, self._doubts)
        if (doubts := self._doubts - self._forgiven) >= MOST_DOUBTS and self._last_crash:
            self.end(
                f"it failed {doubts} tasks that other boards then ran, and finished none. "
                f"The last time, {self._last_crash}"
            )

    def _judge(self, ticket: str, held: Held, failure: Failure, was_sound: bool) -> None:
        """Blames the rows, unless the fault may well be this slot's."""
        fleet = read_fleet(self._link)
        if fleet.silent:  # It is known within seconds whether those slots are left to try.
            tasks.give_back(self._link, self._slot.id, ticket)
            return
        is_suspect = failure.is_the_slots or (failure.is_fatal and self._plan.device is not None)
        if not (is_suspect and self._pass_on(ticket, held, failure, fleet)):
            # A board that is only too small for one job stays, for the others.
            self._last_crash = None if failure.kind == "memory" else failure.cause
            self._blame(ticket, held, failure, was_sound, fleet)
        elif failure.is_fatal:
            self.end(failure.cause)

    def _blame(
        self, ticket: str, held: Held, failure: Failure, was_sound: bool, fleet: Fleet
    ) -> None:
        def suitability(slot: Slot) -> tuple[int, int]:
            activity = fleet.activity[slot.id]
            return int(activity.get("doubts", 0)), activity["held"]

        routes, stage = route(held.needs, fleet.open), held.task.stage
        able = [slot for slot in fleet.open if stage in routes.get(slot.id, ())]
        found = sentence(held.task, failure, self._slot, was_sound, sorted(able, key=suitability))
        is_replaced = tasks.replace(self._link, self._slot.id, ticket, *found)
        is_guilty = is_replaced and found.parts[0].verdict and not held.has_passed
        if is_guilty and tasks.count_guilty(self._link, held.job) >= HOPELESS:
            jobs.fail(self._link, held.job, f"Stage {stage} fails on every row: {failure.cause}")

    def _pass_on(self, ticket: str, held: Held, failure: Failure, fleet: Fleet) -> bool:
        """Leaves the job to other slots. False if this slot is to go on with it.

        If no other can run the job, and the fault is surely this slot's, the job fails.
        """
        needs = replace(held.needs, barred=list(dict.fromkeys([*held.needs.barred, self._slot.id])))
        if unmet(needs, fleet.open) is None:
            jobs.set_routes(self._link, held.job, needs, fleet)
            tasks.give_back(self._link, self._slot.id, ticket)
            return True
        if failure.is_the_slots:
            jobs.fail(self._link, held.job, f"No other worker can run it, and {failure.cause}")
        return failure.is_the_slots
