"""`--shape`, for the commands that look at a model without any rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from edgepool.ops.errors import InputError

if TYPE_CHECKING:
    from edgepool.ops.compiler.tensor import TensorInfo
    from edgepool.ops.graph.frozen import FrozenGraph

shape_option = click.option(
    "--shape", multiple=True, metavar="NAME=1x3x48x320", help="An input's shape. May repeat."
)


def known_shapes(graph: "FrozenGraph", texts: Sequence[str]) -> dict[str, "TensorInfo"]:
    return dict(_input(graph, text) for text in texts)


def _input(graph: "FrozenGraph", text: str) -> tuple[str, "TensorInfo"]:
    import numpy as np

    from edgepool.ops.compiler.tensor import TensorInfo
    from edgepool.ops.rows.row_axis import check_shape

    ports = {port.name: port for port in graph.inputs}
    name, _, sides = text.rpartition("=")
    name = name or (graph.inputs[0].name if len(ports) == 1 else "")
    if name not in ports:
        raise InputError(f"--shape {text}: the model's inputs are {', '.join(ports)}. Name one.")
    if not all(side.isdecimal() and int(side) for side in sides.lower().split("x")):
        raise InputError(f"--shape is written like {name}=1x3x48x320, not {text!r}.")
    shape = tuple(map(int, sides.lower().split("x")))
    check_shape(ports[name], shape)
    return name, TensorInfo(np.dtype(ports[name].dtype or "float32"), shape)
