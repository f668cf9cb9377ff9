"""The job options on the command line, declared once for every command that starts a job."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from edgepool.options import JobOptions
from edgepool.scheduler.options import Option, flag

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file, or hf://OWNER/REPO/FILE.")
]
InputArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT",
        help="Photos (files, folders, globs, lists, archives), text, tables, .npy or .npz.",
    ),
]
OutOption = Annotated[
    Path,
    typer.Option(
        "--out", "-o", metavar="OUT", help="A .jsonl, .npz, .csv, .parquet or .coco.json file."
    ),
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]


def takes_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer every job option, and hands them to the command's `options` parameter."""
    declared = JobOptions.declared()

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in declared}
        command(**arguments, options=JobOptions.of(**given))

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    parameters = [*own, *(_parameter(*named) for named in declared.items())]
    gather.__dict__["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def precision_lines(summary: Mapping[str, Any]) -> list[str]:
    """What each model of a job below float32 chose, and the agreement that it measured."""
    titles = {"precision": "Precision", "then_precision": "Precision of the second model"}
    if summary.keys().isdisjoint(titles):
        return []
    from edgepool.ops.quantiser.report import PrecisionReport

    return [f"{titles[key]}: {PrecisionReport(**summary[key])}" for key in titles if key in summary]


def _parameter(name: str, declared: Option) -> inspect.Parameter:
    # A switch that is neither on nor off by default can be set either way.
    is_open = declared.typed is bool and getattr(JobOptions(), name) is None
    flags = f"{flag(name)}/{flag(f'no_{name}')}" if is_open else flag(name)
    option = typer.Option(flags, metavar=declared.metavar, help=declared.help, show_default=False)
    kind: Any = declared.typed
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
