"""What is added after a model: probabilities and the best classes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from edgepool.inputs.text_files import read_json, read_text
from edgepool.ops import layers
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.rows.decode import GEOMETRY
from edgepool.ops.rows.state import STATE
from edgepool.options import JobOptions, Scores
from edgepool.recipes.description import listed_names

_KEEP_MEANING = ("Identity", "Reshape", "Squeeze", "Flatten", "Cast", "Quantize", "Dequantize")

Tensors = Mapping[str, TensorInfo]


def with_scores(graph: FrozenGraph, tensors: Tensors, how: Scores) -> FrozenGraph:
    """A model that already ends in that function is left as it is."""
    port = sole_output(graph, "--scores")
    shape = info(tensors, port).shape
    axis = next((axis for axis in range(len(shape) - 1, 0, -1) if shape[axis] > 1), -1)
    if len(shape) == 4 and shape[1] > 1 and how == "softmax":
        raise InputError(f"--scores softmax cannot tell which axis of {list(shape)} has classes.")
    if how == "softmax" and math.prod(shape[1:]) == 1 and len(shape) > 1:
        raise InputError(
            "The model gives one score a row, whose softmax is 1. Use --scores sigmoid."
        )
    if _ends_in(graph, port.name, how):
        return graph
    builder = extending(graph)
    (x,) = builder.add(layers.Cast("float32"), [port.name], "scores.real")
    layer = layers.Softmax(axis) if how == "softmax" else layers.Activation("Sigmoid")
    (x,) = builder.add(layer, [x], "scores")
    outputs = [Port(x, "float32", port.dims) if own is port else own for own in graph.outputs]
    return renamed(builder.graph(outputs), {x: port.name})


def class_count(graph: FrozenGraph, tensors: Tensors, copies: int) -> int:
    shape = info(tensors, port := sole_output(graph, "--top-k")).shape
    sides = [n for n in (shape[1:] if shape[:1] == (copies,) else shape) if n != 1]
    if len(sides) > 1:
        raise InputError(
            f"--top-k needs one score for each class, but {port.name!r} has the shape "
            f"{list(shape)}. Leave it out to get the whole output."
        )
    return math.prod(sides)


def sole_output(graph: FrozenGraph, option: str) -> Port:
    ports = own_outputs(graph)
    if len(ports) != 1:
        names = [port.name for port in ports]
        raise InputError(f"{option} works on one output. Choose one of {names} with --outputs.")
    return ports[0]


def class_names(
    options: JobOptions, classes: int, own: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Those of `--labels`, or else the model's own."""
    if not options.labels:
        return own
    labels = given_labels(options)
    if len(labels) != classes:
        mend = "Use the model's own list."
        if len(labels) == classes + 1:
            mend = f"If the first, {labels[0][:40]!r}, is a background class or a title, drop it."
        elif "" in labels:
            mend = f"Line {labels.index('') + 1} is blank."
        raise InputError(
            f"{options.labels} has {len(labels)} labels, but the model gives {classes} scores, "
            f"so names would not match their classes. {mend}"
        )
    return labels


def given_labels(options: JobOptions) -> tuple[str, ...]:
    """One name a line, a JSON list, or a JSON object by index such as a config's `id2label`."""
    if not options.labels:
        return ()
    if (path := Path(options.labels)).suffix.lower() != ".json":
        return tuple(line.strip() for line in read_text(path).rstrip().split("\n"))
    given = read_json(path)
    labels = listed_names(given.get("id2label", given) if isinstance(given, dict) else given)
    if labels is None:
        raise InputError(f"{path} holds no list of names, and no names by index from 0.")
    return labels


def own_outputs(graph: FrozenGraph) -> list[Port]:
    return [port for port in graph.outputs if not port.name.startswith((GEOMETRY, STATE))]


def info(tensors: Tensors, port: Port) -> TensorInfo:
    if port.name not in tensors:
        raise InputError(
            f"The shape of {port.name!r} depends on the data, so it is no list of scores."
        )
    return tensors[port.name]


def extending(graph: FrozenGraph) -> GraphBuilder:
    builder = GraphBuilder()
    builder.extend(graph)
    return builder


def _ends_in(graph: FrozenGraph, name: str, how: Scores) -> bool:
    for node in reversed(graph.nodes):
        if name in node.outputs:
            if node.kind not in _KEEP_MEANING:
                last = getattr(node.layer, "activation", None) or node.layer
                if how == "sigmoid":
                    return last == layers.Activation("Sigmoid")
                return isinstance(last, layers.Softmax) and not last.log
            name = node.inputs[0]
    return False


def renamed(graph: FrozenGraph, names: Mapping[str, str]) -> FrozenGraph:
    """A tensor that already has one of the new names gives it up."""
    names = {**{new: f"{new}:model" for new in names.values()}, **names}
    return replace(
        graph,
        outputs=tuple(
            replace(port, name=names.get(port.name, port.name)) for port in graph.outputs
        ),
        nodes=tuple(node.renamed(names) for node in graph.nodes),
        constants={names.get(name, name): value for name, value in graph.constants.items()},
    )
