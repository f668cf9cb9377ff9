"""What every command shares: types of values, exit codes, and which stream gets what."""

import enum
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")
COUNT = click.IntRange(min=1)
PORT = click.IntRange(0, 65535)
PATH = click.Path(readable=False, path_type=Path)


class ExitCode(enum.IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    SOME_ROWS_FAILED = 3
    INTERRUPTED = 130


def say(message: str) -> None:
    """Messages go to stderr, so that stdout holds only what a script reads."""
    print(message, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def precision_lines(summary: Mapping[str, Any]) -> list[str]:
    """What each model of a job below float32 chose, and the agreement that it measured."""
    titles = {"precision": "Precision", "then_precision": "Precision of the second model"}
    if summary.keys().isdisjoint(titles):
        return []
    from edgepool.ops.quantiser.report import PrecisionReport

    return [f"{titles[key]}: {PrecisionReport(**summary[key])}" for key in titles if key in summary]
