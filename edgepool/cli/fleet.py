"""The commands that make up a pool: `broker`, `worker`, `workers` and `drain`."""

import contextlib
import os
import platform
import time
from pathlib import Path

import click

from edgepool.cli.console import COUNT, PATH, PORT, json_flag, print_json, say
from edgepool.cli.pool_option import connected, pool_option, restart_without_secret
from edgepool.ops.errors import Error

DEFAULT_PORT = 6479
"""Not Redis's own, on which Debian's package starts a server."""
_TICK_SECONDS = 0.5


@click.command()
@click.option("--port", type=PORT, default=DEFAULT_PORT, metavar="N", help="0 picks a free one.")
@click.option("--data", type=PATH, metavar="DIR", help="Where jobs and the password are kept.")
@click.option("--lan", is_flag=True, help="Serve other machines, over TLS.")
@click.option("--host", metavar="NAME", help="This machine's name in the URL.")
@click.option("--memory", metavar="SIZE", help="Redis's limit; by default 40% of memory.")
@click.option("--url-file", type=PATH, metavar="FILE", help="Write the URL here, not to stdout.")
def broker(
    port: int,
    data: Path | None,
    lan: bool,
    host: str | None,
    memory: str | None,
    url_file: Path | None,
) -> None:
    """Run a pool's Redis, and print the pool's URL."""
    from platformdirs import user_data_path

    from edgepool.scheduler.broker import service
    from edgepool.scheduler.ledger.pool import adopt, keep_time
    from edgepool.scheduler.units import parse_size

    folder = data or user_data_path("edgepool") / "broker"
    limit = parse_size(memory) if memory else None
    with service.broker(folder, port, lan, host, limit) as (address, link, server):
        adopt(link)
        if url_file:
            service.write_secret(url_file, f"{address.url}\n".encode())
        else:
            print(address.url, flush=True)
        say(f"The pool at {address} is up, with its data in {folder}.")
        try:
            while server.poll() is None:
                with contextlib.suppress(Error):  # Workers and clients report Redis's faults.
                    keep_time(link)
                time.sleep(_TICK_SECONDS)
        except KeyboardInterrupt:
            return
    if code := server.returncode:
        raise Error(
            f"Redis stopped with the code {code}. Start the broker again on the same --data."
        )


@click.command()
@pool_option
@click.option("--name", metavar="NAME", help="By default, host name and process id.")
@click.option("--backends", metavar="LIST", help="Offer only these; by default all present.")
@click.option(
    "--tag", multiple=True, metavar="TAG", help="A word that jobs may --require. May repeat."
)
@click.option("--threads", type=COUNT, metavar="N", help="Threads for the CPU's kernels.")
@click.option("--memory", metavar="SIZE", help="Budget for weights and tensors, as 512M.")
@click.option(
    "--task-timeout",
    type=click.FloatRange(min=1),
    default=60,
    metavar="SECONDS",
    help="How overdue a task is when it has hung.",
)
@click.option("--wait", is_flag=True, help="Wait for a pool that is not up.")
@click.option("--events", is_flag=True, help="Report tasks to Celery's monitors, such as Flower.")
def worker(
    pool: str | None,
    name: str | None,
    backends: str | None,
    tag: tuple[str, ...],
    threads: int | None,
    memory: str | None,
    task_timeout: float,
    wait: bool,
    events: bool,
) -> None:
    """Join a pool, and run its tasks until drained."""
    restart_without_secret(pool)

    from edgepool.ops.runtime.registry import checked_names
    from edgepool.scheduler.broker.address import Address
    from edgepool.scheduler.units import parse_size
    from edgepool.worker.service import serve
    from edgepool.worker.settings import WorkerSettings, default_memory

    settings = WorkerSettings(
        name=f"{platform.node()}-{os.getpid()}" if name is None else name,
        memory=parse_size(memory) if memory else default_memory(),
        backends=None if backends is None else checked_names(backends),
        tags=tag,
        threads=threads,
        task_timeout=task_timeout,
        events=events,
    )
    serve(Address.of(pool), settings, wait)


@click.command()
@pool_option
@click.option("--absent", is_flag=True, help="With --json, list the absent after the live.")
@json_flag
def workers(pool: str | None, absent: bool, as_json: bool) -> None:
    """List a pool's workers: live, lost or taken out."""
    from edgepool.cli.display import absence_line, print_workers
    from edgepool.scheduler.ledger.status import read_fleet

    with connected(pool) as client:
        found, refused = client.workers(absent=True), read_fleet(client.link).refused
    live = [worker for worker in found if "since" not in worker]
    if as_json:
        print_json(found if absent else live)
    else:
        print_workers(live)
    for absence in found[len(live) :]:
        (say if as_json else print)(absence_line(absence))
    for name, version in refused.items():
        say(f"The worker {name!r} was refused: it speaks wire version {version}.")


@click.command()
@click.argument("name", help="As `edgepool workers` lists it.")
@pool_option
@json_flag
def drain(name: str, pool: str | None, as_json: bool) -> None:
    """Let a worker finish and leave, or forget an absent one."""
    with connected(pool) as client:
        client.drain(name)
    say(f"{name} takes no more tasks, and leaves when its last is done.")
    if as_json:
        print_json({"name": name, "state": "draining"})
