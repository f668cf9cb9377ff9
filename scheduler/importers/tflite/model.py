"""Reads a TFLite file."""

from dataclasses import replace
from typing import Any

import tflite

from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.scheduler.importers.context import Refusals
from edgepool.scheduler.importers.tflite import operators  # noqa: F401
from edgepool.scheduler.importers.tflite.subgraph import Subgraph, TfliteSource
from edgepool.scheduler.importers.tflite.tensors import entries


def read_tflite(content: bytes) -> FrozenGraph:
    source = TfliteSource(tflite.Model.GetRootAs(content), content, Refusals())
    main = Subgraph(source, 0, GraphBuilder())
    if not main.outputs:
        raise ModelError("It has no outputs. Export it again.")
    names = _port_names(main)
    aliases = {i: x for i, x in _signature(source.model).items() if x not in names.values()}
    builder = main.builder = GraphBuilder([*names.values(), *aliases.values()])

    def port_of(index: int) -> Port:
        return replace(main.tensor(index).port(names[index]), alias=aliases.get(index, ""))

    inputs, ports = [], []
    for index in main.inputs:
        inputs.append(builder.placeholder())
        with source.refusals.collecting(f"the input {names[index]!r}"):
            inputs[-1] = builder.input(port_of(index))
    for index, result in dict(zip(main.outputs, main.walk(inputs), strict=True)).items():
        with source.refusals.collecting(f"the output {names[index]!r}"):
            ports.append(port := port_of(index))
            if index not in main.inputs:
                builder.rename(result, port.name, fresh=False)
    source.refusals.raise_if_any()
    return builder.graph(ports)


def _port_names(main: Subgraph) -> dict[int, str]:
    """The file's own names, where those are given and distinct."""
    names: dict[int, str] = {}
    for index in dict.fromkeys([*main.inputs, *main.outputs]):
        name = main.name_of(index)
        names[index] = name if name and name not in names.values() else f"{name}:tensor{index}"
    return names


def _signature(model: Any) -> dict[int, str]:
    """The names that the main subgraph's signature gives its tensors, by their indices."""
    for signature in entries(model, "SignatureDefs"):
        if signature.SubgraphIndex() == 0:
            ports = (*entries(signature, "Inputs"), *entries(signature, "Outputs"))
            return {p.TensorIndex(): (p.Name() or b"").decode(errors="replace") for p in ports}
    return {}
