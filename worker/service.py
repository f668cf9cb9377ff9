"""`edgepool worker`: joins a pool and stays until it is drained."""

import contextlib
import logging
import signal
import time

from edgepool.ops.errors import Unsupported
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import Denied, Unavailable
from edgepool.scheduler.ledger.pool import greet, risks
from edgepool.scheduler.processes import adopt_orphans, end_descendants
from edgepool.worker.log import log, start_log
from edgepool.worker.settings import WorkerSettings
from edgepool.worker.supervisor import Supervisor


def serve(address: Address, settings: WorkerSettings, wait: bool) -> None:
    """The first SIGTERM or Ctrl-C drains the worker, and a second ends it at once."""
    start_log(logging.INFO, settings.name)
    _greet(address, settings.name, wait)
    adopt_orphans()
    signals: list[int] = []
    try:
        supervisor = Supervisor(address, [settings])
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.append(number))
        while supervisor.is_working and len(signals) < 2:
            if signals and not supervisor.is_draining:
                log.info("finishing its tasks; signal again to stop at once")
                supervisor.drain()
            supervisor.tick()
    finally:
        end_descendants()
    if supervisor.faults:
        raise Unsupported(f"The worker has no slot left. {' '.join(supervisor.faults)}")
    log.info("left the pool")


def _greet(address: Address, name: str, wait: bool) -> None:
    has_said = False
    with contextlib.closing(Link(address)) as link:
        while True:
            try:
                found = risks(link)
                greet(link, name)
            except Denied as error:
                raise Denied(f"The worker {name} is refused. {error}") from None
            except Unavailable as error:
                if not wait:
                    raise
                if not has_said:
                    log.warning("%s Waiting for it.", error)
                has_said = True
                time.sleep(1)
            else:
                break
    for risk in found:
        log.warning("%s", risk)
