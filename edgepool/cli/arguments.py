"""The arguments that name a model, its inputs and its output."""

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
    help="Photos, video, sound, text, tables or arrays: files, folders, globs or archives.",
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
