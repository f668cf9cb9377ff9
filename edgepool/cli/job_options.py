"""The job options on the command line, declared once for every command that starts a job."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from edgepool.options import JobOptions, flag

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
    Path, typer.Option("--out", "-o", metavar="OUT", help="A .jsonl, .npz, .csv or .parquet file.")
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]

_DECLARED: dict[str, tuple[Any, str | None, str]] = {
    "preprocess": (str, "HOW", "imagenet, unit, signed, raw, or the publisher's JSON config."),
    "size": (str, "HxW", "The size to give photos, where the model leaves it open."),
    "resize": (str, "HOW", "stretch, crop or letterbox."),
    "mean": (str, "A,B,C", "Subtracted from pixels, in the model's order of channels."),
    "std": (str, "A,B,C", "Divides pixels, after the mean."),
    "bgr": (bool, None, "The model takes blue, green, red."),
    "geometry": (bool, None, "Add each photo's size, and the map from model pixels to its own."),
    "column": (list[str], "NAME", "A table's column of text or numbers. May repeat."),
    "id_column": (str, "NAME", "The table's column that names each row in the output."),
    "decimal": (str, ".|,", "A table's decimal mark, where its numbers leave it in doubt."),
    "tokenizer": (str, "FILE", "The model's tokenizer.json, if it is not beside the model."),
    "max_tokens": (int, "N", "Cut longer texts to this length."),
    "constant": (list[str], "NAME=VALUE", "An input shared by all rows: JSON or a .npy file."),
    "limit": (int, "N", "Run only the first N rows."),
    "outputs": (list[str], "NAME", "Keep only this output of the model. May repeat."),
    "embed": (str, "mean|cls", "Pool a text model's tokens into one normalised vector."),
    "scores": (str, "softmax|sigmoid", "Turn logits into probabilities."),
    "top_k": (int, "K", "Give each row's K best classes."),
    "labels": (str, "FILE", "The names of the classes, one a line."),
    "backends": (str, "LIST", "Allow only these of neon, opencl and reference."),
    "split": (str, "auto|workload", "Cut the model where it pays, or at every workload."),
    "require": (list[str], "TAG", "Use only workers with this tag. May repeat."),
    "priority": (int, "N", "Jobs with a higher number go first."),
    "wait": (bool, None, "Queue the job even if no live worker can run it."),
    "batch_size": (int, "N", "Rows in a task. By default, chosen from time and memory."),
    "threads": (int, "N", "Threads for the CPU's kernels."),
    "trace": (str, "FILE", "Write a timeline of the tasks, for Perfetto or chrome://tracing."),
}


def takes_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer every job option, and hands them to the command's `options` parameter."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _DECLARED}
        command(**arguments, options=JobOptions.of(**given))

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    parameters = [*own, *(_parameter(name, *declared) for name, declared in _DECLARED.items())]
    gather.__dict__["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def _parameter(name: str, kind: Any, metavar: str | None, help: str) -> inspect.Parameter:
    option = typer.Option(flag(name), metavar=metavar, help=help, show_default=False)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
