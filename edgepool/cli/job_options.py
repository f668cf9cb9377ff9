"""What the commands that start a job share, besides its options."""

from collections.abc import Mapping
from typing import Any

import click

from edgepool.cli.console import PATH
from edgepool.jobs.flags import WORD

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


def precision_lines(summary: Mapping[str, Any]) -> list[str]:
    """What each model of a job below float32 chose, and the agreement that it measured."""
    titles = {"precision": "Precision", "then_precision": "Precision of the second model"}
    if summary.keys().isdisjoint(titles):
        return []
    from edgepool.ops.quantiser.report import PrecisionReport

    return [f"{titles[key]}: {PrecisionReport(**summary[key])}" for key in titles if key in summary]
