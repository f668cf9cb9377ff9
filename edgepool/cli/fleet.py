"""The commands that make up a pool: `broker`, `worker`, `workers` and `drain`."""

import contextlib
import os
import platform
import time
from pathlib import Path
from typing import Annotated

import typer

from edgepool.cli.console import JsonFlag, print_json, say
from edgepool.cli.pool_option import PoolOption, connected, restart_without_secret
from edgepool.ops.errors import Error

commands = typer.Typer()
DEFAULT_PORT = 6479
"""Not Redis's own, on which Debian's package starts a server."""
_TICK_SECONDS = 0.5


@commands.command()
def broker(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = DEFAULT_PORT,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where jobs and the password are kept.")
    ] = None,
    lan: Annotated[bool, typer.Option("--lan", help="Serve other machines, over TLS.")] = False,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="This machine's name in the URL.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Redis's limit; by default 40% of memory.")
    ] = None,
    url_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the URL here, not to stdout.")
    ] = None,
) -> None:
    """Run a pool's Redis with safe settings, and print the pool's URL."""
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


@commands.command()
def worker(
    pool: PoolOption = None,
    name: Annotated[str | None, typer.Option(help="By default, host name and process id.")] = None,
    backends: Annotated[
        str | None, typer.Option(metavar="LIST", help="Offer only these; by default all present.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(help="A word that jobs may --require. May repeat.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Threads for the CPU's kernels.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Budget for weights and tensors, as 512M.")
    ] = None,
    task_timeout: Annotated[
        float,
        typer.Option(min=1, metavar="SECONDS", help="How overdue a task is when it has hung."),
    ] = 60,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for a pool that is not up.")] = False,
    events: Annotated[
        bool, typer.Option("--events", help="Report tasks to Celery's monitors, such as Flower.")
    ] = False,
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
        tags=tuple(tag or ()),
        threads=threads,
        task_timeout=task_timeout,
        events=events,
    )
    serve(Address.of(pool), settings, wait)


@commands.command()
def workers(
    pool: PoolOption = None,
    absent: Annotated[
        bool, typer.Option("--absent", help="With --json, list the absent after the live.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List a pool's live workers, and those that were lost or taken out."""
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


@commands.command()
def drain(
    name: Annotated[str, typer.Argument(help="As `edgepool workers` lists it.")],
    pool: PoolOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let one worker finish its tasks and leave, or forget one that is absent."""
    with connected(pool) as client:
        client.drain(name)
    say(f"{name} takes no more tasks, and leaves when its last is done.")
    if as_json:
        print_json({"name": name, "state": "draining"})
