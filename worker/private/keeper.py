"""The keeper of a private pool: one process over its Redis and its workers.

It reads one line of JSON, answers with one when the workers have joined, and ends them all when
anything more arrives or its client dies.
"""

import io
import json
import logging
import os
import subprocess
import sys
from contextlib import closing
from typing import Any

from edgepool.ops.errors import Error
from edgepool.ops.limits import machine_memory
from edgepool.scheduler.broker.server import checked_program, start_server
from edgepool.scheduler.processes import adopt_orphans, end_descendants


def keep(order: dict[str, Any]) -> None:
    settings = {"bind": "127.0.0.1", "port": order["port"], "requirepass": order["password"]}
    # Redis would load any dump.rdb in the user's folder, so it is given a name that no file has.
    settings |= {"dbfilename": os.urandom(16).hex(), "maxmemory": machine_memory() // 2}
    server = start_server(settings, subprocess.DEVNULL)
    try:
        checked_program()
        _supervise(order, server)
    finally:
        end_descendants(sparing=server.pid)  # A worker that outlived Redis would report its loss.


def _supervise(order: dict[str, Any], server: subprocess.Popen[bytes]) -> None:
    from edgepool.ops.runtime.registry import checked_names
    from edgepool.scheduler.broker.address import Address
    from edgepool.scheduler.broker.link import Link
    from edgepool.scheduler.ledger.pool import mark_private
    from edgepool.worker.log import start_log
    from edgepool.worker.settings import WorkerSettings, default_memory
    from edgepool.worker.supervisor import Supervisor

    start_log(logging.WARNING, "private pool")
    count = len(order["workers"])
    workers = [
        WorkerSettings(
            name=f"local-{number}",
            memory=order["memory"] or default_memory() // count,
            backends=backends and checked_names(backends),
            tags=tuple(order["tags"]),
            threads=order["threads"],
            share=(number - 1, count),
            is_private=True,
        )
        for number, backends in enumerate(order["workers"], 1)
    ]
    address = Address("127.0.0.1", order["port"], order["password"])
    supervisor = Supervisor(address, workers)
    while not supervisor.is_settled:
        if supervisor.tick([sys.stdin]):
            return
        if server.poll() is not None:
            raise Error("Its Redis did not start. Check that `redis-server --version` works.")
    if not supervisor.is_working:
        raise Error(" ".join(supervisor.faults))
    with closing(Link(address)) as link:
        mark_private(link)
    print(json.dumps(None), flush=True)
    while not supervisor.tick([sys.stdin]):
        pass


def main() -> None:
    adopt_orphans()
    try:
        # Unbuffered, so that an order to stop which follows at once stays to be seen.
        keep(json.loads(io.FileIO(sys.stdin.fileno(), closefd=False).readline()))
    except Error as error:
        print(json.dumps(str(error)), flush=True)
    except BrokenPipeError:
        pass
    finally:
        end_descendants()
    os._exit(0)


if __name__ == "__main__":
    main()
