"""Reads `--then "MODEL [OPTIONS]"`."""

import argparse
import os
import shlex
from typing import Any, NoReturn

from edgepool.ops.errors import InputError
from edgepool.options import JobOptions
from edgepool.scheduler.options import flag

_OWN = {
    *("preprocess", "size", "resize", "mean", "std", "bgr", "geometry", "constant"),
    *("outputs", "embed", "scores", "top_k", "min_score", "labels", "backends", "require"),
    *("precision", "calibrate"),
    *("threads", "batch_size", "split"),
}
"""The options that a second model may have. The last change no result, and the job's are used."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f'Cannot follow --then: {message[:200]}. Write "MODEL [OPTIONS]".')


def parsed(command: str) -> tuple[str, JobOptions]:
    """The words are split as a shell splits them, unless all of them together name a file."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("MODEL")
    for name, declared in JobOptions.declared().items():
        how: dict[str, Any] = {"type": declared.typed}
        if declared.typed in (bool, list[str]):
            how = {"action": "store_true" if declared.typed is bool else "append"}
        parser.add_argument(flag(name), default=None, **how)
    try:
        words = [command] if os.path.isfile(command) else shlex.split(command)
    except ValueError as error:
        parser.error(str(error).lower())
    given = vars(parser.parse_args([os.path.expanduser(word) for word in words]))
    return given.pop("MODEL"), JobOptions.of(**given)


def check_own(options: JobOptions) -> None:
    if others := sorted(options.given().keys() - _OWN):
        raise InputError(f"{flag(others[0])} does not apply to the model of --then. Leave it out.")
