"""The pass that rewrites a float graph as a scheme says."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import FLOAT32, Array
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.graph.passes.rewriting import Upstream
from edgepool.ops.layers import Layer, Quantisation
from edgepool.ops.quantiser.guarding import entries, guarded
from edgepool.ops.quantiser.rounding import rounded
from edgepool.ops.quantiser.scheme import Grid, Scheme, before_activation
from edgepool.ops.quantiser.structure import data_inputs, is_curved, upper_bound, weights_of

_MOST_BIAS = 2**30


def narrowed_graph(graph: FrozenGraph, scheme: Scheme) -> FrozenGraph:
    """Every tensor that is left keeps its name and its real values, and every node its id."""
    rewriting = _Rewriting(graph, scheme)
    for node in graph.nodes:
        rewriting.visit(node)
    if not scheme.limits:
        rewriting.spread_nan(graph)
    narrow = replace(graph, nodes=tuple(rewriting.nodes), constants=rewriting.names.constants)
    narrow = replace(narrow, float16=scheme.float16, float32_nodes=scheme.float32_nodes)
    return (guarded(narrow, graph, scheme, rewriting.stored) if scheme.limits else narrow).pruned()


class _Rewriting:
    """Each 8-bit result is also dequantised. Pruning drops the conversions that nothing reads."""

    def __init__(self, graph: FrozenGraph, scheme: Scheme) -> None:
        self.nodes: list[Node] = []
        self.names = Upstream(graph)
        self._scheme = scheme
        self._products, self._storing = set(scheme.products), set(scheme.storing)
        self.stored: dict[str, str] = {}
        self._rows: dict[str, tuple[str, ...]] = {}

    def visit(self, node: Node) -> None:
        layer, first = node.layer, node.inputs[0] if node.inputs else ""
        if node.id in self._products and isinstance(layer, layers.Convolution):
            self._convolve(node, layer)
        elif node.id in self._products:
            self._multiply(node)
        elif node.id in self._storing:
            self._follow(node)
        elif isinstance(layer, layers.ShapeOf) and first in self.stored:
            self.nodes.append(replace(node, inputs=(self.stored[first],)))
        else:
            self.nodes.append(node)

    def spread_nan(self, graph: FrozenGraph) -> None:
        """A missing value in a float input must not come out as a plausible result."""
        first = entries(
            graph, {x.id for x in graph.nodes if x.kind == "Convolution"} & self._products
        )
        sources: dict[str, set[str]] = {}
        for node in graph.data_nodes:
            found = {name for x in node.inputs for name in sources.get(x, ())}
            if node.id in first:
                found.add(first[node.id])
            sources.update(dict.fromkeys(node.outputs, found))
        for output in dict.fromkeys(port.name for port in graph.outputs):
            for x in sorted(sources.get(output, ())):
                plain = self.names.unused(f"{output} (unchecked)")
                self.nodes = [node.renamed({output: plain}) for node in self.nodes]
                self._add(plain, layers.SpreadNaN(), [plain, x], output)

    def _add(self, id: str, layer: Layer, inputs: list[str | Array], *outputs: str) -> None:
        names = (
            x if isinstance(x, str) else self.names.constant(f"{id}.{place}", x)
            for place, x in enumerate(inputs)
        )
        self.nodes.append(Node(id, layer, tuple(names), outputs))

    def _integers(self, name: str) -> str:
        if name not in self.stored:
            self.stored[name] = stored = self.names.unused(f"{name} (int8)")
            grid = self._scheme.grids[name]
            self._add(stored, layers.Quantize(grid.axis), [name, *_parameters(grid)], stored)
        return self.stored[name]

    def _store(self, id: str, layer: Layer, inputs: list[str | Array], *outputs: str) -> None:
        """Adds a node that gives the integers of real tensors."""
        stored = {name: self.names.unused(f"{name} (int8)") for name in outputs}
        self.stored |= stored
        self._add(id, layer, inputs, *stored.values())
        for name in outputs:
            grid, id = self._scheme.grids[name], self.names.unused(f"{name} (real)")
            self._add(id, layers.Dequantize(grid.axis), [stored[name], *_parameters(grid)], name)

    def _follow(self, node: Node) -> None:
        grids, data = self._scheme.grids, data_inputs(node)
        inputs: list[str | Array] = [*map(self._integers, data), *node.inputs[len(data) :]]
        layer, output = node.layer, grids[node.outputs[0]]
        if isinstance(layer, layers.Pad):
            inputs[2:3] = [np.array(output.zero, np.uint8)]
        elif isinstance(layer, layers.ElementwiseBinary):
            own = tuple(grids[name].quantisation for name in data)
            plain = replace(layer, activation=None)
            layer = layers.Quantised(plain, own, output.quantisation, *_bounds(node))
        self._store(node.id, layer, inputs, *node.outputs)

    def _convolve(self, node: Node, layer: layers.Convolution) -> None:
        (name, *_), grids = node.inputs, self._scheme.grids
        x, grid, plain = self._integers(name), grids[name], replace(layer, activation=None)
        weights, scale, bias = self._weights(node, layer, grid)
        if node.id not in self._storing:
            scaled = layers.ScaledConvolution(plain, layer.activation)
            zero, scale = np.array(grid.zero, np.uint8), scale * grid.steps.max()
            self._add(node.id, scaled, [x, weights, zero, scale, bias], *node.outputs)
            return
        sums = before_activation(node) if is_curved(node) else node.outputs[0]
        output = grids[sums]
        own = Quantisation("int8", tuple((scale / output.factors).tolist()), (0,) * len(scale), 0)
        given = grid.quantisation, own, None
        stored = layers.Quantised(plain, given, output.quantisation, *_bounds(node))
        self._store(node.id, stored, [x, weights, bias / output.factors], sums)
        if layer.activation and is_curved(node):
            result = grids[node.outputs[0]].quantisation
            table = layers.Quantised(layer.activation, (output.quantisation,), result)
            self._store(f"{node.id} (activation)", table, [self.stored[sums]], *node.outputs)

    def _weights(
        self, node: Node, layer: layers.Convolution, grid: Grid
    ) -> tuple[Array, Array, Array]:
        """The integers, their scales, and a bias that makes up for their error on a mean input."""
        real = weights_of(node, self.names.constants)
        outputs, depth = len(real), real.shape[-1]

        def by_output(vector: Array) -> Array:
            return vector.reshape(layer.groups, 1, depth).repeat(outputs // layer.groups, axis=0)

        has_bias = any(node.inputs[2:])
        bias = self.names.constants[node.inputs[2]] if has_bias else np.zeros(outputs, FLOAT32)
        evened = real.reshape(outputs, -1, depth) * by_output(grid.factors)
        whole, scale = rounded(
            evened, self._scheme.weight_bits, np.abs(bias) / grid.steps.max() / _MOST_BIAS
        )
        errors = evened.sum(axis=1) - whole.sum(axis=1, dtype=FLOAT32) * scale[:, np.newaxis]
        means = by_output(self._scheme.means[node.inputs[0]] / grid.factors)[:, 0]
        whole = whole.reshape(real.shape)
        whole = np.moveaxis(whole, -1, 1) if layer.layout == "NCHW" else whole
        return whole, scale, bias + (errors * means).sum(axis=1)

    def _multiply(self, node: Node) -> None:
        if (name := node.inputs[0]) not in self._rows:
            parts = self._rows[name] = tuple(
                self.names.unused(f"{name} ({part})") for part in ("int8", "step", "low")
            )
            self._add(parts[0], layers.QuantizeRows(), [name], *parts)
        (x, step, low), real = self._rows[name], weights_of(node, self.names.constants)
        whole, scale = rounded(real[:, np.newaxis], self._scheme.weight_bits)
        totals = whole.sum(axis=(1, 2), dtype=FLOAT32) * scale
        layer = layers.ScaledMatMul(getattr(node.layer, "activation", None))
        inputs: list[str | Array] = [x, whole[:, 0], step, low, scale, totals, *node.inputs[2:]]
        self._add(node.id, layer, inputs, *node.outputs)


def _parameters(grid: Grid) -> tuple[Array, Array]:
    """The scale and zero point of `Quantize` and `Dequantize`."""
    scale = grid.steps if np.ptp(grid.steps) else np.array(grid.steps[0])
    return scale, np.array(grid.zero, np.uint8)


def _bounds(node: Node) -> tuple[float, float]:
    bound = upper_bound(node)
    return (0.0, bound) if bound else (-math.inf, math.inf)
