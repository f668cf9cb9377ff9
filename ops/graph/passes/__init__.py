"""Rewrites of a graph that hold at any shape. They run once, before the graph travels."""

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.passes import patterns, weights
from edgepool.ops.graph.passes.bodies import optimise_bodies
from edgepool.ops.graph.passes.constants import fold_constants
from edgepool.ops.graph.passes.quantising import keep_quantised
from edgepool.ops.graph.passes.rewriting import rewrite
from edgepool.ops.layers import Dequantize

RULES = (
    patterns.clip_as_activation,
    patterns.square,
    patterns.squared_difference,
    patterns.l2_normalization,
    patterns.layer_normalization,
    patterns.softmax,
    patterns.gelu,
    patterns.swish,
    patterns.hard_swish,
)
ABSORPTIONS = (
    weights.affine_into_convolution,
    weights.affine_into_layer_normalization,
    weights.activation_into_producer,
    weights.signed_weights,
)


def optimise(graph: FrozenGraph) -> FrozenGraph:
    """Patterns are matched first, since an absorption may take a node that a pattern needs.
    Quantised weights are not dequantised until the layers that take them in 8 bits are found."""
    graph = optimise_bodies(graph, optimise)
    graph = rewrite(fold_constants(graph, spared=(Dequantize,)), RULES)
    if any(isinstance(node.layer, Dequantize) for node in graph.nodes):
        graph = fold_constants(keep_quantised(graph))
    return rewrite(graph, ABSORPTIONS)
