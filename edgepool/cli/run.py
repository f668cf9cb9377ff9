"""`edgepool run`."""

import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgepool.cli.arguments import input_arguments, model_argument, out_option, overwrite_flag
from edgepool.cli.console import COUNT, ExitCode, json_flag, precision_lines, print_json, say
from edgepool.cli.pool_option import pool_option
from edgepool.jobs.flags import takes_job_options
from edgepool.options import JobOptions

if TYPE_CHECKING:
    from edgepool.jobs.engine import Engine


@click.command()
@model_argument
@input_arguments
@out_option
@click.option("--workers", type=COUNT, metavar="N", help="Run on a private pool of N workers.")
@pool_option
@overwrite_flag
@click.option(
    "--retry-failed", is_flag=True, help="Run the failed rows again, and merge them into OUT."
)
@json_flag
@takes_job_options
def run(
    model: str,
    inputs: tuple[str, ...],
    out: Path,
    options: JobOptions,
    workers: int | None,
    pool: str | None,
    overwrite: bool,
    retry_failed: bool,
    as_json: bool,
) -> None:
    """Run a model over the inputs, here or on a pool.

    OUT appears only when whole. After an interruption, the same command resumes.

    \b
    edgepool run yolo11n.onnx photos/ --detect -o boxes.jsonl
    edgepool run resnet.onnx photos/ --preprocess imagenet --top-k 5 -o top.csv
    edgepool run minilm.onnx reviews.csv --column text --embed mean -o out.npz
    """
    start = time.monotonic()
    try:
        with contextlib.closing(_engine(pool, workers, options)) as engine:
            # The pool boots while these load.
            from edgepool.jobs.flow import run_to_file
            from edgepool.jobs.model import JobModel
            from edgepool.jobs.resuming import Resumption
            from edgepool.outputs.target import Target

            how = Resumption(overwrite, retry_failed, options.update)
            target = Target(out, replaces=any(how))
            loaded = JobModel(model, options)
            summary = run_to_file(engine, loaded, list(inputs), target, how)
    except KeyboardInterrupt:
        say("edgepool: Stopped. The same command goes on from here.")
        sys.exit(ExitCode.INTERRUPTED)
    summary["seconds"] = round(time.monotonic() - start, 3)
    say(_described(summary, out, target.errors))
    if as_json:
        print_json(summary)
    sys.exit(ExitCode.SOME_ROWS_FAILED if summary["failed"] else ExitCode.DONE)


def _engine(url: str | None, workers: int | None, options: JobOptions) -> "Engine":
    if workers or url:
        from edgepool.jobs.pool_engine import PoolEngine

        if workers:
            return PoolEngine.private(workers, options.backends, options.threads)
        return PoolEngine.at(url)
    from edgepool.jobs.local import LocalEngine

    return LocalEngine(options)


def _described(summary: Mapping[str, Any], out: Path, errors: Path) -> str:
    lines = [_written(summary, out)]
    if resumed := summary["resumed"]:
        lines.append(f"Rows kept from an earlier run: {resumed:,}.")
    if truncated := summary["truncated"]:
        lines.append(
            f"Rows truncated to {summary['max_tokens']:,} tokens: {truncated:,}. "
            "See --max-tokens and --chunk."
        )
    if summary["skipped"]:
        lines.append(_skipped(summary))
    lines += precision_lines(summary)
    if failed := summary["failed"]:
        lines.append(f"Rows that failed: {failed:,}. See {errors}, then use --retry-failed.")
    return "\n".join(lines)


def _written(summary: Mapping[str, Any], out: Path) -> str:
    where = f"to {out} in {summary['seconds']:.1f} s."
    records = f"{summary['records']:,} {summary['unit']}" if "records" in summary else ""
    if "files" in summary:
        return f"Wrote {records} of {summary['files']:,} files {where}"
    line = f"Wrote {summary['rows'] - summary['failed']:,} of {summary['rows']:,} rows {where}"
    return f"{line} They have {records}." if records else line


def _skipped(summary: Mapping[str, Any]) -> str:
    count, first = summary["skipped"], summary.get("first_skipped", ())
    kinds = {"frames": "photos or videos", "windows": "sound"}
    kind = ".txt or .md" if "max_tokens" in summary else kinds.get(summary.get("unit", ""))
    more = " and more (--list-skipped names all)" if count > len(first) else ""
    names = ", ".join(map(repr, first))
    return f"Files skipped, as they are not {kind or 'photos'}: {count:,}. They are {names}{more}."
