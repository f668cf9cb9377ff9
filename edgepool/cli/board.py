"""The commands that look after a board and a pool: `doctor`, `warm` and `dashboard`."""

import dataclasses
from typing import Annotated

import typer

from edgepool.cli.console import ExitCode, JsonFlag, print_json
from edgepool.cli.pool_option import PoolOption

commands = typer.Typer()


@commands.command()
def doctor(pool: PoolOption = None, as_json: JsonFlag = False) -> None:
    """Check this board and its link to the pool, and say how to mend what is wrong."""
    from edgepool.cli.display import printable
    from edgepool.worker.board.doctor import examine

    diagnoses = []
    for diagnosis in examine(pool):
        diagnoses.append(diagnosis)
        if not as_json:
            print(
                f"{diagnosis.state:<8} {diagnosis.check:<9} {printable(diagnosis.detail)}",
                flush=True,
            )
        if diagnosis.mend and not as_json:
            print(f"{'':<18} {diagnosis.mend}", flush=True)
    if as_json:
        print_json([dataclasses.asdict(diagnosis) for diagnosis in diagnoses])
    if any(diagnosis.state == "problem" for diagnosis in diagnoses):
        raise typer.Exit(ExitCode.FAILED)


@commands.command()
def warm(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
) -> None:
    """Compile all the CPU's kernels ahead of the first job, and prepare the given models."""
    from edgepool.cli.warmup import warm_up

    warm_up(models or [])


@commands.command()
def dashboard(
    pool: PoolOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8479,
) -> None:
    """Serve a pool's status page and Prometheus metrics on loopback, and print their URL."""
    from edgepool.dashboard.app import serve
    from edgepool.scheduler.broker.address import Address

    serve(Address.of(pool), port, lambda url: print(url, flush=True))
