"""Wraps a quantised model so that it takes floats, or its own type, and gives real values."""

from collections.abc import Mapping
from dataclasses import replace

from numpy import dtype
from numpy.typing import DTypeLike

from edgepool.ops import layers
from edgepool.ops.graph.builder import GraphBuilder
from edgepool.ops.graph.frozen import FrozenGraph, Port


def with_real_values(graph: FrozenGraph, given: Mapping[str, DTypeLike]) -> FrozenGraph:
    """Adds `Quantize` and `Dequantize` at the ports. `given` has the type of each input's rows.

    Ports keep their names. A graph that needs no change is returned as it is.
    """
    floats = {name for name, kind in given.items() if dtype(kind).kind == "f"}
    made = {name for node in graph.nodes for name in node.outputs}
    entering = [port for port in graph.inputs if port.quantisation and port.name in floats]
    leaving = [port for port in graph.outputs if port.quantisation and port.name in made]
    if not entering and not leaving:
        return graph
    stored = {port.name: f"{port.name} (stored)" for port in (*entering, *leaving)}
    builder = GraphBuilder([*made, *stored.values()])

    def real(port: Port) -> Port:
        return Port(port.name, "float32", port.dims) if port.name in stored else port

    def convert(layer: layers.Layer, port: Port, source: str, target: str) -> None:
        assert port.quantisation is not None
        inputs = (source, *port.quantisation.arrays())
        (result,) = builder.add(layer, inputs, f"{port.name} ({layer.kind.lower()})")
        builder.rename(result, target, fresh=True)

    builder.extend(replace(graph, inputs=tuple(map(real, graph.inputs)), nodes=()))
    for port in entering:
        convert(layers.Quantize(), port, port.name, stored[port.name])
    builder.extend(FrozenGraph((), (), tuple(node.renamed(stored) for node in graph.nodes), {}))
    for port in leaving:
        convert(layers.Dequantize(), port, stored[port.name], port.name)
    built = builder.graph([real(port) for port in graph.outputs])
    return replace(built, float16=graph.float16, float32_nodes=graph.float32_nodes)
