"""The process of one slot: it probes its backends, then keeps its lease and its Celery worker."""

import contextlib
import functools
import gc
import os
import secrets
import signal
import time
from multiprocessing.connection import Connection
from typing import NoReturn

from edgepool.ops import wire
from edgepool.ops.errors import Error, Unsupported
from edgepool.ops.runtime.cores import fast_cores
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link, patiently
from edgepool.scheduler.ledger.absences import note_taken_out
from edgepool.scheduler.planning.fleet import BESIDE_A_GPU, Slot
from edgepool.scheduler.processes import die_with_parent, end_descendants
from edgepool.worker.board.abilities import AbilityProbe
from edgepool.worker.board.probe import choose_device, describe_board, measure_link, measured_speed
from edgepool.worker.consumer.app import celery_app, serve
from edgepool.worker.lease import Lease
from edgepool.worker.log import log, start_log
from edgepool.worker.settings import SlotPlan
from edgepool.worker.watchdog import Watchdog

TAKEN_OUT = 3
"""The exit code of a slot that does not work. One that was drained exits with 0."""
_WATCH_SECONDS = 0.1
_BEAT_SECONDS = 1


def run_slot(address: Address, plan: SlotPlan, report: Connection) -> None:
    """Reports None once it has joined, and a reason if it is taken out. SIGTERM drains it."""
    die_with_parent()
    start_log(log.level, str(plan))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: _exit(0))
    if plan.cores:
        os.sched_setaffinity(0, plan.cores)
        fast_cores.cache_clear()
    choose_device(plan.device)
    try:
        slot = _probed(address, plan)
    except Error as error:
        with contextlib.suppress(Error), contextlib.closing(Link(address)) as link:
            note_taken_out(link, plan.worker.name, plan.kind, str(error))
        report.send(str(error))
        _exit(TAKEN_OUT)
    lease = Lease(address, slot, plan)

    def drain(*_: object) -> None:
        lease.draining = True

    signal.signal(signal.SIGTERM, drain)
    app = celery_app(address, slot.id, plan.worker.events)
    gc.freeze()  # The collector would otherwise copy every page that the child shares.
    watchdog = Watchdog(functools.partial(serve, app, address, slot, plan), lease)
    lease.beat()
    report.send(None)
    beat_at = time.monotonic()
    while not lease.is_over:
        watchdog.watch(_WATCH_SECONDS)
        if time.monotonic() - beat_at > (_WATCH_SECONDS if lease.draining else _BEAT_SECONDS):
            lease.beat()
            beat_at = time.monotonic()
    end_descendants()
    lease.leave()
    if lease.fault:
        report.send(lease.fault)
    _exit(TAKEN_OUT if lease.fault else 0)


def _probed(address: Address, plan: SlotPlan) -> Slot:
    speeds, abilities = {}, AbilityProbe(plan.worker.is_private)
    for backend in plan.backends:
        try:
            speeds[backend] = measured_speed(backend, plan.threads, plan.device)
        except Unsupported as error:
            if len(plan.backends) == 1:
                raise Unsupported(f"{backend} does not work here: {error}") from None
            log.warning("%s does not work here, and is left out: %s", backend, error)
    with contextlib.closing(Link(address)) as link:
        _, bandwidth = patiently(lambda: measure_link(link), 60)
    return Slot(
        id=f"v{wire.VERSION}.{'+'.join(speeds)}.{secrets.token_hex(4)}",
        worker=plan.worker.name,
        kind=plan.kind,
        speeds=speeds,
        memory=plan.memory,
        tags=plan.worker.tags,
        link=bandwidth,
        threads=plan.threads,
        device=plan.device_name,
        board=describe_board(plan, list(speeds)) | ({BESIDE_A_GPU: True} if plan.niceness else {}),
        abilities=abilities.result(),
    )


def _exit(code: int) -> NoReturn:
    end_descendants()
    os._exit(code)
