"""What every command shares: exit codes, and which stream gets what."""

import enum
import json
import sys
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]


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
