"""The commands that look after a board and a pool: `doctor`, `warm` and `dashboard`."""

import dataclasses
import sys

import click

from edgepool.cli.console import PORT, ExitCode, json_flag, print_json
from edgepool.cli.pool_option import pool_option
from edgepool.jobs.flags import WORD


@click.command()
@pool_option
@json_flag
def doctor(pool: str | None, as_json: bool) -> None:
    """Check this board and its link, and say what to mend."""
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
        sys.exit(ExitCode.FAILED)


@click.command()
@click.argument("models", type=WORD, nargs=-1, metavar="[MODEL]...")
def warm(models: tuple[str, ...]) -> None:
    """Compile the kernels, and prepare models, ahead of a job."""
    from edgepool.cli.warmup import warm_up

    warm_up(list(models))


@click.command()
@pool_option
@click.option("--port", type=PORT, default=8479, metavar="N", help="0 picks a free one.")
def dashboard(pool: str | None, port: int) -> None:
    """Serve a pool's status page and Prometheus metrics. They are on loopback."""
    from edgepool.dashboard.app import serve
    from edgepool.scheduler.broker.address import Address

    serve(Address.of(pool), port, lambda url: print(url, flush=True))
