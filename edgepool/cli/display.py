"""Prints workers and jobs for a terminal."""

import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgepool.cli.console import precision_lines
from edgepool.scheduler.units import duration, megabytes, per_second

_UNLIMITED_WIDTH = 10_000


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def printable(text: str) -> str:
    """Escapes control characters, which would let a name send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_workers(workers: Sequence[Mapping[str, Any]]) -> None:
    if not workers:
        print("The pool has no live worker. Start one with `edgepool worker --pool URL`.")
        return
    print_table(
        [
            "NAME",
            "STATE",
            "BACKENDS",
            "DECODERS",
            "CPU",
            "TAGS",
            "ROWS/S",
            "COMPUTE/TRANSFER/WAIT",
            "MEMORY",
            "TEMP",
            "THROTTLED",
        ],
        (
            [
                worker["name"],
                worker["state"],
                ",".join(worker["backends"]),
                ",".join(worker["decoders"]) or "-",
                f"{worker['cores']} x {worker['instruction_set'] or worker['machine']}",
                ",".join(worker["tags"]) or "-",
                per_second(worker["rate"]),
                "/".join(f"{share:.0%}" for share in (worker["shares"] or {}).values()) or "-",
                megabytes(worker["memory"]),
                "-" if worker["temperature"] is None else f"{worker['temperature']:.0f} C",
                {None: "-", True: "YES", False: "no"}[worker["throttled"]],
            ]
            for worker in workers
        ),
    )


def absence_line(absence: Mapping[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(absence["since"]))
    return printable(
        f"{absence['name']}/{absence['slot']} was {absence['state']} at {when}, "
        f"{duration(absence['seconds'])} ago: {absence['reason'].rstrip('.')}."
    )


def fetching_lines(job: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is fetching the model: {megabytes(fetched)} of about {megabytes(job['weights'])}."
        for name, fetched in job["fetching"].items()
    ]


def print_jobs(jobs: Sequence[Mapping[str, Any]]) -> None:
    if not jobs:
        print("The pool has no jobs.")
        return
    print_table(
        ["JOB", "STATE", "MODEL", "PRIORITY", "ROWS", "FAILED", "ROWS/S", "LEFT"],
        (
            [
                job["job"],
                job["phase"],
                job["model"],
                job["priority"],
                f"{job['rows'] + job['resumed']:,}/{job['total']:,}",
                f"{job['failed']:,}",
                per_second(job["rate"]),
                duration(job["seconds_left"]),
            ]
            for job in jobs
        ),
    )


def print_job(job: Mapping[str, Any]) -> None:
    print_jobs([job])
    lines = [
        f"{name}: {worker['tasks']:,} tasks on {', '.join(worker['backends']) or 'no backend'}"
        for name, worker in job["workers"].items()
    ]
    lines += precision_lines(job)
    if job["skipped"]:
        lines.append(f"Files skipped, as they are of another kind: {job['skipped']:,}.")
    if job["truncated"]:
        limit = f"{job['max_tokens']:,}" if "max_tokens" in job else "the model's limit of"
        lines.append(f"Rows truncated to {limit} tokens: {job['truncated']:,}.")
    lines += fetching_lines(job)
    lines += (f"Failed: {failure['id']}: {failure['reason']}" for failure in job["failures"])
    if job["row_error"] and not job["failures"]:
        lines.append(f"A failed row: {job['row_error']}")
    if job["error"] or job["waiting"]:
        lines.append(job["error"] or f"{job['waiting']}.")
    if job["expires_in"] is not None:
        lines.append(f"Its results are kept for {duration(job['expires_in'])}, or until collected.")
    elif job["collected"]:
        lines.append("Its results were collected.")
    for line in lines:
        print(printable(line))
