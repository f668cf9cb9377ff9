"""Reads a TFLite file."""

import tflite

from edgepool.ops import layers
from edgepool.ops.errors import ModelError
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.scheduler.importers.site import Missing, computed_input
from edgepool.scheduler.importers.tflite import operators  # noqa: F401
from edgepool.scheduler.importers.tflite.subgraph import Reading, Subgraph


def read_tflite(content: bytes) -> FrozenGraph:
    reading = Reading(tflite.Model.GetRootAs(content), content, Missing())
    main = Subgraph(reading, 0, GraphBuilder())
    if not main.outputs:
        raise ModelError("It has no outputs. Export it again.")
    names = _port_names(main)
    builder = main.builder = GraphBuilder(names.values())
    inputs, ports = [], []
    for index in main.inputs:
        inputs.append(builder.placeholder())
        with reading.missing.noting(f"the input {names[index]!r}"):
            inputs[-1] = computed_input(builder, main.tensor(index).port(names[index]))
    for index, result in dict(zip(main.outputs, main.walk(inputs), strict=True)).items():
        with reading.missing.noting(f"the output {names[index]!r}"):
            ports.append(port := main.tensor(index).port(names[index]))
            if index not in main.inputs:
                if port.dtype == "float16":
                    (result,) = builder.add(layers.Cast("float16"), [result], port.name)
                builder.rename(result, port.name, fresh=False)
    reading.missing.refuse()
    return builder.graph(ports)


def _port_names(main: Subgraph) -> dict[int, str]:
    """The file's own names, where those are given and distinct."""
    names: dict[int, str] = {}
    for index in dict.fromkeys([*main.inputs, *main.outputs]):
        name = main.name_of(index)
        names[index] = name if name and name not in names.values() else f"{name}:tensor{index}"
    return names
