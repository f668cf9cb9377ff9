"""Reads `--then "MODEL [OPTIONS]"`."""

import os
import shlex

import click

from edgepool.jobs.flags import takes_job_options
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


@click.command(add_help_option=False)
@click.argument("model")
@takes_job_options
def _then(model: str, options: JobOptions) -> tuple[str, JobOptions]:
    return model, options


def parsed(command: str) -> tuple[str, JobOptions]:
    """The words are split as a shell splits them, unless all of them together name a file."""
    try:
        words = [command] if os.path.isfile(command) else shlex.split(command)
        with _then.make_context("--then", list(map(os.path.expanduser, words))) as context:
            model, options = _then.invoke(context)
    except (click.UsageError, ValueError) as error:
        why = error.format_message() if isinstance(error, click.UsageError) else str(error)
        raise InputError(f'--then is written "MODEL [OPTIONS]". {why[:200]}') from None
    return model, options


def check_own(options: JobOptions) -> None:
    if others := sorted(options.given().keys() - _OWN):
        raise InputError(f"{flag(others[0])} does not apply to the model of --then. Leave it out.")
