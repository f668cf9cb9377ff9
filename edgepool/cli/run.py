"""`edgepool run`."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgepool.cli.console import ExitCode, JsonFlag, print_json, say
from edgepool.cli.job_options import (
    InputArguments,
    ModelArgument,
    OutOption,
    OverwriteFlag,
    takes_job_options,
)
from edgepool.cli.pool_option import PoolOption
from edgepool.ops.errors import InputError
from edgepool.options import JobOptions

if TYPE_CHECKING:
    from edgepool.jobs.engine import Engine

commands = typer.Typer()

WorkersOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Run on a private pool of N workers.")
]
RetryFlag = Annotated[
    bool, typer.Option("--retry-failed", help="Run the failed rows again, and merge them into OUT.")
]


@commands.command()
@takes_job_options
def run(
    model: ModelArgument,
    inputs: InputArguments,
    out: OutOption,
    options: JobOptions,
    workers: WorkersOption = None,
    pool: PoolOption = None,
    overwrite: OverwriteFlag = False,
    retry_failed: RetryFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a model over the inputs: here, on private workers, or on a pool.

    OUT appears only when whole. After an interruption, the same command resumes.
    """
    start = time.monotonic()
    _check_apart(out, [model, *inputs])
    try:
        with _engine(pool, workers, options) as engine:
            # The pool boots while these load.
            from edgepool.jobs.running import run_to_file
            from edgepool.jobs.work import prepare
            from edgepool.outputs.target import Target

            target = Target(out, replaces=overwrite or retry_failed)
            work = prepare(model, inputs, options)
            summary = run_to_file(engine, work, target, overwrite, retry_failed)
    except KeyboardInterrupt:
        say("edgepool: Stopped. The same command goes on from here.")
        raise typer.Exit(ExitCode.INTERRUPTED) from None
    summary["seconds"] = round(time.monotonic() - start, 3)
    say(_described(summary, out, target.errors))
    if as_json:
        print_json(summary)
    raise typer.Exit(ExitCode.SOME_ROWS_FAILED if summary["failed"] else ExitCode.DONE)


def _check_apart(out: Path, sources: Sequence[str]) -> None:
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in sources):
        raise InputError(f"{out} is also an input of this job. Choose another output.")


def _engine(
    url: str | None, workers: int | None, options: JobOptions
) -> "contextlib.AbstractContextManager[Engine]":
    if url or workers:
        from edgepool.jobs.pool_engine import open_engine

        return open_engine(url, workers, options)
    if options.require:
        raise InputError("--require chooses among a pool's workers. Give --pool, or leave it out.")
    from edgepool.jobs.engine import InProcess

    return contextlib.nullcontext(InProcess())


def _described(summary: Mapping[str, Any], out: Path, errors: Path) -> str:
    written = summary["rows"] - summary["failed"]
    lines = [
        f"Wrote {written:,} of {summary['rows']:,} rows to {out} in {summary['seconds']:.1f} s."
    ]
    notes = {
        "resumed": "Rows kept from an earlier run: {:,}.",
        "skipped": "Files skipped, as they are not photos: {:,}.",
        "truncated": "Rows truncated to the model's limit of tokens: {:,}. See --max-tokens.",
    }
    lines += [note.format(summary[key]) for key, note in notes.items() if summary[key]]
    if failed := summary["failed"]:
        lines.append(f"Rows that failed: {failed:,}. See {errors}, then use --retry-failed.")
    return "\n".join(lines)
