"""Keeps tensors in 8 bits. Importers write every quantised operator as Dequantize, the layer on
real numbers, and Quantize; this pass takes the two conversions away again.

A Dequantize sinks below the layers that only move elements, and a Quantize rises above them. Where
the two meet around a layer, it becomes a `Quantised` one.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import FLOAT32
from edgepool.ops.graph.frozen import FrozenGraph, Node
from edgepool.ops.graph.passes.rewriting import Upstream
from edgepool.ops.graph.specialise import check_inputs
from edgepool.ops.layers import Layer, Quantisation
from edgepool.ops.layers.quantised.integer import EIGHT_BITS

_VIEWS = (layers.Reshape, layers.Flatten, layers.Squeeze, layers.Unsqueeze, layers.Transpose)
_MOVES = (
    *(*_VIEWS, layers.Slice, layers.StridedSlice, layers.Crop, layers.Split, layers.Reverse),
    *(layers.Gather, layers.GatherElements, layers.GatherNd, layers.Tile, layers.Expand),
    *(layers.DepthToSpace, layers.BatchToSpace, layers.ReverseSequence, layers.TopK),
)
_FILL_INPUT = {layers.Pad: 2, layers.SpaceToBatch: 3}
_COMPUTED = (
    *(layers.Convolution, layers.FullyConnected, layers.MatMul, layers.Activation),
    *(layers.ElementwiseUnary, layers.ElementwiseBinary, layers.Reduce, layers.GlobalPooling),
    *(layers.Pooling2d, layers.Resize, layers.Softmax, layers.L2Normalization),
)


class _Stored(NamedTuple):
    """The integers that a real tensor was dequantised from."""

    name: str
    quantisation: Quantisation


def keep_quantised(graph: FrozenGraph) -> FrozenGraph:
    keeping = _KeepingBytes(graph)
    for node in graph.nodes:
        keeping.visit(node)
    constants = keeping.upstream.constants
    return replace(graph, nodes=tuple(keeping.nodes), constants=constants).pruned()


class _KeepingBytes:
    def __init__(self, graph: FrozenGraph) -> None:
        self.upstream = Upstream(graph)
        self.nodes: list[Node] = []
        self._ids = {node.id for node in graph.nodes}

    def visit(self, node: Node) -> None:
        source = self._stored(node.inputs[0]) if node.inputs else None
        wanted = self._parameters(node) if isinstance(node.layer, layers.Quantize) else None
        if wanted and _is_plain(wanted):
            self._store(node.inputs[0], wanted, node.outputs[0], node)
        elif source is None or not _is_plain(source.quantisation):
            self._add(node)
        elif isinstance(node.layer, layers.ShapeOf | layers.ArgMinMax):
            self._add(replace(node, inputs=(source.name,)))
        elif (inputs := self._moved_inputs(node, source)) is not None:
            self._sink(node, inputs)
        else:
            self._add(node)

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        self.upstream.producers.update(dict.fromkeys(node.outputs, node))

    def _copy_of(self, node: Node, x: str, output: str) -> Node:
        """The same Quantize or Dequantize, applied to `x`."""
        id = f"{node.id}#{len(self._ids)}"
        self._ids.add(id)
        return Node(id, node.layer, (x, *node.inputs[1:]), (output,))

    def _parameters(self, node: Node) -> Quantisation | None:
        """The scale and zero point of a conversion, if they are constants of a simple form."""
        assert isinstance(node.layer, layers.Quantize | layers.Dequantize)
        x, scale, zero = (self.upstream.constants.get(name) for name in (*node.inputs, "", "")[:3])
        typed = zero if any(node.inputs[2:]) else x
        if scale is None or typed is None or node.layer.block or typed.dtype.kind not in "iu":
            return None
        scales = tuple(scale.reshape(-1).tolist())
        zeros = (0,) if zero is None else tuple(zero.reshape(-1).tolist())
        if scale.dtype != FLOAT32 or scale.ndim > 1 or len(zeros) not in (1, len(scales)):
            return None
        if not scales or not all(0 < value < math.inf for value in scales):
            return None
        axis = node.layer.axis if len(scales) > 1 else None
        return Quantisation(typed.dtype.name, scales, zeros * (len(scales) // len(zeros)), axis)

    def _stored(self, name: str) -> _Stored | None:
        node = self.upstream.producers.get(name)
        if node is None or not isinstance(node.layer, layers.Dequantize):
            return None
        quantisation = self._parameters(node)
        return _Stored(node.inputs[0], quantisation) if quantisation else None

    def _moved_inputs(self, node: Node, source: _Stored) -> tuple[str, ...] | None:
        """The inputs with which the node does the same to the stored integers, if it can."""
        inputs = [source.name, *node.inputs[1:]]
        if _picks_elements(node.layer):
            return tuple(inputs)
        if (place := _FILL_INPUT.get(type(node.layer))) is None:
            return None
        inputs += [""] * (place + 1 - len(inputs))
        fill, known = self._stored(inputs[place]), self.upstream.constants.get(inputs[place])
        if fill and fill.quantisation == source.quantisation:
            inputs[place] = fill.name
        elif not inputs[place] or (known is not None and not known.any()):
            inputs[place] = self.upstream.constant(
                f"{node.id}.zero", source.quantisation.arrays()[1]
            )
        else:
            return None
        return tuple(inputs)

    def _sink(self, node: Node, inputs: tuple[str, ...]) -> None:
        dequantize = self.upstream.producers[node.inputs[0]]
        real = node.outputs[:1] if isinstance(node.layer, layers.TopK) else node.outputs
        stored = {name: self.upstream.unused(f"{name}.stored") for name in real}
        outputs = tuple(stored.get(name, name) for name in node.outputs)
        self._add(replace(node, inputs=inputs, outputs=outputs))
        for name in real:
            self._add(self._copy_of(dequantize, stored[name], name))

    def _store(self, name: str, wanted: Quantisation, output: str, quantize: Node) -> None:
        """Adds nodes that give the real tensor `name` as the integers `output`."""
        node = self.upstream.sole_producer(name)
        if node and isinstance(node.layer, (layers.Concat, layers.Stack, *_VIEWS)):
            data = node.inputs[:1] if isinstance(node.layer, _VIEWS) else node.inputs
            stored = [self.upstream.unused(f"{x}.stored") for x in data]
            for x, target in zip(data, stored, strict=True):
                self._store(x, wanted, target, quantize)
            self._add(replace(node, inputs=(*stored, *node.inputs[len(data) :]), outputs=(output,)))
        else:
            plain = (
                quantize if name == quantize.inputs[0] else self._copy_of(quantize, name, output)
            )
            self._add(self._quantised(name, wanted, plain) or plain)

    def _quantised(self, name: str, wanted: Quantisation, quantize: Node) -> Node | None:
        node, bounds = self.upstream.sole_producer(name), (-math.inf, math.inf)
        if node and (clamp := _clamp(node.layer)):
            name, bounds = node.inputs[0], clamp
            node = self.upstream.sole_producer(name)
        if self._stored(name):
            node = Node(quantize.id, layers.Identity(), (name,), ())
        elif node is None or not isinstance(node.layer, _COMPUTED):
            return None
        check_inputs(node)
        sources = [self._stored(x) for x in node.inputs]
        if not sources or not sources[0] or not _is_plain(sources[0].quantisation):
            return None
        inputs = tuple(s.name if s else x for s, x in zip(sources, node.inputs, strict=True))
        layer: Layer = layers.Quantised(
            node.layer, tuple(s and s.quantisation for s in sources), wanted, *bounds
        )
        if layer == layers.Quantised(layers.Identity(), (wanted,), wanted):
            layer = layers.Identity()
        return Node(node.id, layer, inputs, quantize.outputs)


def _is_plain(quantisation: Quantisation) -> bool:
    return quantisation.axis is None and quantisation.dtype in EIGHT_BITS


def _picks_elements(layer: Layer) -> bool:
    match layer:
        case layers.Pooling2d(pool="Max") | layers.GlobalPooling(function="Max"):
            return True
        case layers.Reduce(function="Max" | "Min"):
            return True
        case layers.Resize(mode="nearest"):
            return layer.coordinates != "tf_crop_and_resize"
    return isinstance(layer, _MOVES)


def _clamp(layer: Layer) -> tuple[float, float] | None:
    match layer:
        case layers.Activation(function="ReLu"):
            return 0.0, math.inf
        case layers.Activation(function="BoundedReLu") if layer.b <= layer.a:
            return layer.b, layer.a
    return None
