"""Sorts nodes so that each follows those it reads. ONNX requires that, but ONNX Runtime does not,
and its float16 converter and its optimiser write nodes out of order."""

import graphlib
import heapq

import onnx

from edgepool.ops.errors import ModelError


def sort_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> set[str]:
    """Sorts in place, subgraphs too, and gives the names that the graph reads from outside.

    Nodes that are already in order stay as they are.
    """
    nodes = list(graph.node)
    reads = [
        set(node.input).union(*(sort_nodes(x.g) for x in node.attribute if x.HasField("g")))
        for node in nodes
    ]
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {place: [makers[x] for x in names if x in makers] for place, names in enumerate(reads)}
    if any(maker >= place for place, some in needs.items() for maker in some):
        try:
            ranks = {id(nodes[place]): rank for rank, place in enumerate(_stable_order(needs))}
        except graphlib.CycleError as error:
            name = next(filter(None, nodes[error.args[1][0]].output))
            raise ModelError(f"The tensor {name!r} depends on itself. Export it again.") from None
        graph.node.sort(key=lambda node: ranks[id(node)])
    if isinstance(graph, onnx.FunctionProto):
        return set()
    given = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return {value.name for value in graph.output}.union(*reads) - {*makers, *given}


def _stable_order(needs: dict[int, list[int]]) -> list[int]:
    sorter, order, ready = graphlib.TopologicalSorter(needs), [], list[int]()
    sorter.prepare()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order
