"""The subgraphs of branches and loops."""

from collections.abc import Sequence
from dataclasses import replace

from edgepool.ops.graph.builder import GraphBuilder, Source
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.graph.passes import optimise
from edgepool.scheduler.importers.site import Missing


def sealed(
    builder: GraphBuilder, outputs: Sequence[Port], missing: Missing
) -> tuple[FrozenGraph, list[Source]]:
    """The optimised body, with its constants as further inputs, and the values of those."""
    if missing:  # Its placeholders would only confuse the passes.
        return builder.graph(outputs), []
    body = optimise(builder.graph(outputs))
    inputs = (*body.inputs, *map(Port, body.constants))
    return replace(body, inputs=inputs, constants={}), list(body.constants.values())
