"""Rewrites of weights. Most let a layer absorb what follows it."""

from dataclasses import replace

import numpy as np

from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import Node
from edgepool.ops.graph.passes.rewriting import Upstream

_PRODUCTS = (layers.Convolution, layers.FullyConnected, layers.MatMul)
_WITH_ACTIVATION = (layers.Convolution, layers.FullyConnected, layers.ElementwiseBinary)


def activation_into_producer(node: Node, upstream: Upstream) -> Node | None:
    producer = upstream.sole_producer(node.inputs[0])
    if not isinstance(node.layer, layers.Activation) or producer is None:
        return None
    if not isinstance(layer := producer.layer, _WITH_ACTIVATION) or layer.activation:
        return None
    return replace(producer, layer=replace(layer, activation=node.layer), outputs=node.outputs)


def affine_into_convolution(node: Node, upstream: Upstream) -> Node | None:
    """Batch normalisation, or a constant factor or term for each channel."""
    for x in node.inputs[:2]:
        producer = upstream.sole_producer(x)
        if producer is None or not isinstance(layer := producer.layer, layers.Convolution):
            continue
        parameters = [upstream.constants.get(name) for name in producer.inputs[1:] if name]
        known = [value for value in parameters if value is not None]
        if layer.activation or not known or len(known) < len(parameters) or known[0].ndim < 3:
            continue
        if len(known) > 2 or (layer.output_axis and layer.groups > 1):
            continue
        weights = known[0].swapaxes(0, layer.output_axis)
        bias = known[1] if len(known) > 1 else np.zeros(len(weights), weights.dtype)
        affine = _channel_affine(node, x, upstream, layer, weights)
        if affine is None or bias.shape != weights.shape[:1]:
            continue
        scale, shift = affine
        scaled = weights * scale.reshape(-1, *[1] * (weights.ndim - 1))
        scaled = scaled.swapaxes(0, layer.output_axis)
        inputs = (
            producer.inputs[0],
            upstream.constant(producer.inputs[1], scaled.astype(weights.dtype)),
            upstream.constant(f"{producer.id}.bias", (bias * scale + shift).astype(weights.dtype)),
        )
        return replace(producer, inputs=inputs, outputs=node.outputs)
    return None


def _channel_affine(
    node: Node, x: str, upstream: Upstream, convolution: layers.Convolution, weights: Array
) -> tuple[Array, Array] | None:
    """The scale and shift by output channel that the node applies to `x`."""
    channels, values = len(weights), [upstream.constants.get(n) for n in node.inputs if n != x]
    finite = [value for value in values if value is not None and np.isfinite(value).all()]
    if node.layer == layers.ChannelAffine(convolution.layout) and node.inputs[0] == x:
        fits = len(finite) == 2 and all(value.shape == (channels,) for value in finite)
        return (finite[0], finite[1]) if fits else None
    if len(node.inputs) != 2 or not finite or finite[0].dtype != weights.dtype:
        return None
    shape = (1,) * (weights.ndim - finite[0].ndim) + finite[0].shape
    side = shape[1 if convolution.layout == "NCHW" else -1]
    if len(shape) != weights.ndim or side != finite[0].size or side not in (1, channels):
        return None
    vector = np.broadcast_to(finite[0].reshape(-1), channels)
    if node.layer == layers.ElementwiseBinary("Mul"):
        return vector, np.zeros(channels)
    return (np.ones(channels), vector) if node.layer == layers.ElementwiseBinary("Add") else None


def affine_into_layer_normalization(node: Node, upstream: Upstream) -> Node | None:
    for operation, count in (("Mul", 1), ("Add", 2)):
        for x, value in upstream.operands(node.outputs[0], operation):
            producer = upstream.sole_producer(x)
            if producer is None or not isinstance(producer.layer, layers.LayerNormalization):
                continue
            if len(producer.inputs) == count and value in upstream.constants:
                return replace(producer, inputs=(*producer.inputs, value), outputs=node.outputs)
    return None


def signed_weights(node: Node, upstream: Upstream) -> Node | None:
    """Kernels take int8 weights. Converted here, they are packed once for all sizes of input."""
    layer = node.layer
    weights = upstream.constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
    if weights is None or weights.dtype != np.uint8:
        return None
    inputs = list(node.inputs)
    if isinstance(layer, layers.IntegerProduct):
        inputs += [""] * (4 - len(inputs))
        zero = upstream.constants.get(inputs[3]) if inputs[3] else np.zeros((), np.uint8)
        if zero is None or zero.dtype != np.uint8:
            return None
        inputs[3] = upstream.constant(f"{node.id}.zero", _signed(zero))
    elif (
        isinstance(layer, layers.Quantised)
        and isinstance(layer.layer, _PRODUCTS)
        and layer.inputs[1]
    ):
        zeros = tuple(zero - 128 for zero in layer.inputs[1].zero_points)
        signed = replace(layer.inputs[1], dtype="int8", zero_points=zeros)
        layer = replace(layer, inputs=(layer.inputs[0], signed, *layer.inputs[2:]))
    else:
        return None
    inputs[1] = upstream.constant(inputs[1], _signed(weights))
    return replace(node, layer=layer, inputs=tuple(inputs))


def _signed(values: Array) -> Array:
    return np.asarray(values ^ np.uint8(128)).view(np.int8)
