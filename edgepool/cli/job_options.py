"""The job options on the command line, declared once for every command that starts a job."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import click

from edgepool.cli.console import PATH, WORD
from edgepool.options import JobOptions
from edgepool.scheduler.options import Option, flag

model_argument = click.argument(
    "model", type=WORD, help="An ONNX or TFLite file, or hf://OWNER/REPO/FILE."
)
input_arguments = click.argument(
    "inputs",
    type=WORD,
    nargs=-1,
    required=True,
    metavar="INPUT...",
    help="Photos (files, folders, globs, lists, archives), text, tables, .npy or .npz.",
)
out_option = click.option(
    "--out",
    "-o",
    type=PATH,
    required=True,
    metavar="OUT",
    help="A .jsonl, .npz, .csv, .parquet or .coco.json file.",
)
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace OUT if it exists.")


def takes_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command every job option, gathered in its `options` parameter."""
    declared = JobOptions.declared()

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in declared}
        repeated = {name: list(x) or None for name, x in given.items() if isinstance(x, tuple)}
        command(**arguments, options=JobOptions.of(**given | repeated))

    defaults = vars(JobOptions())
    for name in reversed(declared):
        _option(name, declared[name], defaults[name])(gather)
    return gather


def precision_lines(summary: Mapping[str, Any]) -> list[str]:
    """What each model of a job below float32 chose, and the agreement that it measured."""
    titles = {"precision": "Precision", "then_precision": "Precision of the second model"}
    if summary.keys().isdisjoint(titles):
        return []
    from edgepool.ops.quantiser.report import PrecisionReport

    return [f"{titles[key]}: {PrecisionReport(**summary[key])}" for key in titles if key in summary]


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
