"""The subgraphs of branches and loops."""

from collections.abc import Sequence
from dataclasses import replace

from edgepool.ops.building import GraphBuilder, Source
from edgepool.ops.graph import Graph, Port
from edgepool.ops.passes import optimise


def sealed(builder: GraphBuilder, outputs: Sequence[Port]) -> tuple[Graph, list[Source]]:
    """The optimised body, with its constants as further inputs, and the values of those."""
    body = optimise(builder.graph(outputs))
    inputs = (*body.inputs, *map(Port, body.constants))
    return replace(body, inputs=inputs, constants={}), list(body.constants.values())
