"""The commands that look after a board and a pool: `doctor`, `warm` and `dashboard`."""

import dataclasses
from typing import Annotated

import typer

from edgepool.cli.console import ExitCode, JsonFlag, print_json
from edgepool.cli.pool_option import PoolOption, connected

commands = typer.Typer()


@commands.command()
def doctor(pool: PoolOption = None, as_json: JsonFlag = False) -> None:
    """Check this board and its link to the pool, and say how to mend what is wrong."""
    from edgepool.cli.tables import printable
    from edgepool.worker.board.doctor import examine

    findings = []
    for finding in examine(pool):
        findings.append(finding)
        if not as_json:
            print(f"{finding.state:<8} {finding.check:<9} {printable(finding.detail)}", flush=True)
        if finding.mend and not as_json:
            print(f"{'':<18} {finding.mend}", flush=True)
    if as_json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    if any(finding.state == "problem" for finding in findings):
        raise typer.Exit(ExitCode.FAILED)


@commands.command()
def warm(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...")] = None,
) -> None:
    """Compile kernels ahead of the first job: for the usual layers, and for the given models."""
    from edgepool.cli.warmup import warm_up

    warm_up(models or [])


@commands.command()
def dashboard(
    pool: PoolOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8479,
) -> None:
    """Serve a pool's status page and Prometheus metrics on loopback, and print their URL."""
    from edgepool.dashboard.app import serve

    with connected(pool) as client:
        serve(client.link, port, lambda url: print(url, flush=True))
