"""What every command shares: types of values, exit codes, and which stream gets what."""

import enum
import json
import sys
from pathlib import Path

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
