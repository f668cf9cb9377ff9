"""The commands for jobs that need no client: `submit`, `jobs`, `status`, `results`, `cancel`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgepool.cli.arguments import input_arguments, model_argument, out_option, overwrite_flag
from edgepool.cli.console import PATH, ExitCode, json_flag, precision_lines, print_json, say
from edgepool.cli.pool_option import connected, pool_option
from edgepool.jobs.flags import takes_job_options
from edgepool.options import JobOptions

if TYPE_CHECKING:
    from edgepool.pool import Pool

_job_argument = click.argument("job", help="The id that `submit` printed.")
_WATCH_SECONDS = 0.5


@click.command()
@model_argument
@input_arguments
@pool_option
@json_flag
@takes_job_options
def submit(
    model: str, inputs: tuple[str, ...], options: JobOptions, pool: str | None, as_json: bool
) -> None:
    """Hand a job to a pool and print its id. The workers finish it alone."""
    with connected(pool) as client:
        submitted = client.submit(model, list(inputs), **options.given())
        report = submitted.status()
    for line in precision_lines(report):
        say(line)
    job = report["job"]
    if report["waiting"]:
        say(f"The job is queued. {report['waiting']}.")
    if options.trace:
        say(f"Write its trace with `edgepool results {job} -o OUT --trace {options.trace}`.")
    if as_json:
        print_json(report)
    else:
        print(job)


@click.command()
@pool_option
@json_flag
def jobs(pool: str | None, as_json: bool) -> None:
    """List a pool's jobs."""
    from edgepool.cli.display import print_jobs
    from edgepool.scheduler.client.reports import at_work_first

    with connected(pool) as client:
        found = client.jobs()
    if as_json:
        print_json(found)
    else:
        print_jobs(at_work_first(found))


@click.command()
@_job_argument
@pool_option
@click.option("--watch", is_flag=True, help="Follow the job to its end.")
@json_flag
def status(job: str, pool: str | None, watch: bool, as_json: bool) -> None:
    """Show how far a job is."""
    from edgepool.cli.display import print_job

    with connected(pool) as client:
        report = _watched(client, job) if watch else client.status(job)
    (print_json if as_json else print_job)(report)
    if watch:
        sys.exit(_exit_code(report))


@click.command()
@_job_argument
@out_option
@pool_option
@overwrite_flag
@click.option("--keep", is_flag=True, help="Leave the results in the pool.")
@click.option("--trace", type=PATH, metavar="FILE", help="For a job submitted with --trace.")
@json_flag
def results(
    job: str,
    out: Path,
    pool: str | None,
    overwrite: bool,
    keep: bool,
    trace: Path | None,
    as_json: bool,
) -> None:
    """Wait for a job, and move its results to a file."""
    from edgepool.job import Job
    from edgepool.jobs.flow import save
    from edgepool.outputs.target import Target

    target = Target(out, replaces=overwrite)
    with connected(pool) as client:
        found = Job(client.engine, job, str(trace) if trace else None)
        target.check_apart([], found.trace)
        save(target, found.form, found.ids, found.batches(), overwrite, found.kept)
        if not keep:
            found.release()
        report = found.status()
    say(f"Wrote {report['total'] - report['failed']:,} of {report['total']:,} rows to {out}.")
    for line in precision_lines(report):
        say(line)
    if report["failed"]:
        say(f"Rows that failed: {report['failed']:,}. See {out}.errors.jsonl.")
    if as_json:
        print_json(report)
    sys.exit(_exit_code(report))


@click.command()
@_job_argument
@pool_option
@json_flag
def cancel(job: str, pool: str | None, as_json: bool) -> None:
    """Stop a job, and delete its rows and results from the pool."""
    with connected(pool) as client:
        client.job(job).cancel()
        report = client.status(job)
    say(f"The job {job} is {report['state']}.")
    if as_json:
        print_json(report)


def _watched(client: "Pool", job: str) -> dict[str, Any]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from edgepool.cli.display import fetching_lines, printable
    from edgepool.scheduler.broker.link import patiently
    from edgepool.scheduler.units import duration, per_second

    console, said = Console(stderr=True), ""
    with Live(console=console, transient=True) as live:
        while (report := patiently(lambda: client.status(job)))["state"] == "running":
            line = report["waiting"] or (
                f"{report['rows']:,} of {report['total']:,} rows, {report['failed']:,} failed, "
                f"{per_second(report['rate'])} a second, {duration(report['seconds_left'])} left"
            )
            line = ". ".join([line, *fetching_lines(report)])
            if console.is_terminal:
                live.update(Text(printable(line)))
            elif line != said:
                say(said := line)
            time.sleep(_WATCH_SECONDS)
    return report


def _exit_code(report: dict[str, Any]) -> ExitCode:
    if report["state"] != "done":
        return ExitCode.FAILED
    return ExitCode.SOME_ROWS_FAILED if report["failed"] else ExitCode.DONE
