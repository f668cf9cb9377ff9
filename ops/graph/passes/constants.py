"""Computes what depends on constants alone."""

from dataclasses import replace

from edgepool.ops.compiler.lowering import Lowering
from edgepool.ops.compiler.tensor import Tensor
from edgepool.ops.errors import ModelError, ShapeError
from edgepool.ops.graph.control import Control
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.specialise import lower
from edgepool.ops.layers import Identity, Layer

_MAX_GROWTH_BYTES = 2**20


def fold_constants(graph: FrozenGraph, spared: tuple[type[Layer], ...] = ()) -> FrozenGraph:
    """Also bypasses each `Identity`. A broadcast that would grow large is not folded."""
    constants = dict(graph.constants)
    same: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
        foldable = not isinstance(node.layer, (Control, *spared))
        if foldable and all(name in constants for name in node.inputs if name):
            inputs = {name: Tensor.of(constants[name]) for name in node.inputs if name}
            lowering = Lowering()
            try:
                outputs = lower(lowering, node, inputs)
            except ShapeError as error:
                raise ModelError(f"The model's constants contradict it. {error}") from None
            if all(x.info.nbytes <= x.storage.nbytes + _MAX_GROWTH_BYTES for x in outputs.values()):
                constants.update((name, lowering.dense(x).array) for name, x in outputs.items())
                continue
        if isinstance(node.layer, Identity) and len(node.inputs) == 1:
            same[node.outputs[0]] = node.inputs[0]
        nodes.append(node)
    return _without_final_copies(replace(graph, nodes=tuple(nodes), constants=constants).pruned())


def _without_final_copies(graph: FrozenGraph) -> FrozenGraph:
    """Removes each `Identity` that only names an output, by giving its input that name."""
    ports = {port.name for port in graph.outputs}
    renamable = {name for node in graph.nodes for name in node.outputs} - ports
    names: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        if isinstance(node.layer, Identity) and node.inputs[0] in renamable:
            names[node.inputs[0]] = node.outputs[0]
            renamable.remove(node.inputs[0])
        else:
            nodes.append(node)
    return replace(
        graph, nodes=tuple(node.renamed(names) for node in nodes) if names else graph.nodes
    )
