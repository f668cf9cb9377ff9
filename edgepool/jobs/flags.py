"""The job options as the flags of a command, for the command line and for `--then`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from edgepool.options import JobOptions
from edgepool.scheduler.options import Option, RunOptions, flag

WORD = click.Path(readable=False)
"""Any string, which the shell completes as a file's name."""


def takes_job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command every job option, gathered in its `options` parameter."""
    declared = JobOptions.declared()

    @functools.wraps(command)
    def gather(**arguments: Any) -> Any:
        given = {name: arguments.pop(name) for name in declared}
        repeated = {name: list(x) or None for name, x in given.items() if isinstance(x, tuple)}
        return command(**arguments, options=JobOptions.of(**given | repeated))

    defaults = vars(JobOptions())
    in_help = sorted(declared, key=RunOptions.declared().__contains__)  # Where it runs comes last.
    for name in reversed(in_help):
        _option(name, declared[name], defaults[name])(gather)
    return gather


def _option(name: str, declared: Option, default: object) -> Callable[[Any], Any]:
    if declared.typed is bool:
        # A switch that is neither on nor off by default can be set either way.
        flags = f"{flag(name)}/{flag(f'no_{name}')}" if default is None else flag(name)
        return click.option(flags, is_flag=True, default=default, help=declared.help)
    return click.option(
        flag(name),
        type=declared.typed if declared.typed in (int, float) else WORD,
        multiple=declared.typed == list[str],
        metavar=declared.metavar,
        help=declared.help,
    )
