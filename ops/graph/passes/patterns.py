"""Finds the layers that exporters write out as several."""

import math
from dataclasses import replace

import numpy as np

from edgepool.ops import layers
from edgepool.ops.graph.frozen import Node
from edgepool.ops.graph.passes.rewriting import Upstream
from edgepool.ops.layers import Activation, ElementwiseBinary, Layer

_SQUARE, _SQRT = Activation("Square"), Activation("Sqrt")


def _become(node: Node, layer: Layer, *inputs: str) -> Node:
    return replace(node, layer=layer, inputs=inputs)


def _combined(upstream: Upstream, name: str | None, operation: str, value: float) -> str | None:
    """`x`, if the tensor is `x` combined with about this value."""
    found = upstream.with_number(name, operation)
    return found[0] if found and math.isclose(found[1], value, rel_tol=1e-6) else None


def _divided(upstream: Upstream, name: str | None, divisor: float) -> str | None:
    return _combined(upstream, name, "Div", divisor) or _combined(
        upstream, name, "Mul", 1 / divisor
    )


def _reduced(upstream: Upstream, name: str | None, function: str) -> tuple[str, int] | None:
    """`(x, axis)`, if the tensor is that reduction over one axis, which is kept."""
    node = upstream.producers.get(name or "")
    if node is None or not isinstance(layer := node.layer, layers.Reduce):
        return None
    listed = upstream.constants.get(node.inputs[1]) if any(node.inputs[1:]) else layer.axes
    axes = [] if listed is None else np.reshape(listed, -1).tolist()
    fits = layer.function == function and layer.keepdims and len(axes) == 1
    return (node.inputs[0], int(axes[0])) if fits else None


def clip_as_activation(node: Node, upstream: Upstream) -> Node | None:
    if not isinstance(node.layer, layers.Clip) or not any(node.inputs[1:]):
        return None
    x, low, high = (*node.inputs, "")[:3]
    b = upstream.number(low) if low else -math.inf
    a = upstream.number(high) if high else math.inf
    return None if a is None or b is None else _become(node, Activation("BoundedReLu", a, b), x)


def square(node: Node, upstream: Upstream) -> Node | None:
    twice = next((x for x, y in upstream.operands(node.outputs[0], "Mul") if x == y), None)
    x, exponent = upstream.with_number(node.outputs[0], "Power") or (None, None)
    x = x if exponent == 2 else twice
    return _become(node, _SQUARE, x) if x else None


def squared_difference(node: Node, upstream: Upstream) -> Node | None:
    if node.layer != _SQUARE or not upstream.sole_producer(node.inputs[0]):
        return None
    pairs = upstream.operands(node.inputs[0], "Sub")
    return _become(node, ElementwiseBinary("SqDiff"), *pairs[0]) if pairs else None


def l2_normalization(node: Node, upstream: Upstream) -> Node | None:
    """PyTorch's `normalize`: ReduceL2, Clip, Expand, Div."""
    for x, norm in upstream.operands(node.outputs[0], "Div"):
        clip = upstream.producers.get(norm)
        if clip and clip.layer == layers.Expand():
            if upstream.input_of(clip.inputs[-1], layers.ShapeOf()) != x:
                return None
            clip = upstream.producers.get(clip.inputs[0])
        if clip is None or not isinstance(bound := clip.layer, Activation):
            return None
        reduced = _reduced(upstream, clip.inputs[0], "L2")
        floored = bound.function == "BoundedReLu" and bound.a > 1e38 and bound.b > 1e-18
        if floored and reduced and reduced[0] == x:
            return _become(node, layers.L2Normalization(bound.b**2, axis=reduced[1]), x)
    return None


def layer_normalization(node: Node, upstream: Upstream) -> Node | None:
    """`(x - mean(x)) / sqrt(mean((x - mean(x))²) + eps)` over the last axis."""
    for centred, deviation in upstream.operands(node.outputs[0], "Div"):
        shifted = upstream.with_number(upstream.input_of(deviation, _SQRT), "Add")
        variance = _reduced(upstream, shifted and shifted[0], "Mean")
        if not (shifted and variance) or variance[1] != -1:
            return None
        if upstream.input_of(variance[0], _SQUARE) != centred:
            return None
        for x, mean in upstream.operands(centred, "Sub"):
            if _reduced(upstream, mean, "Mean") == (x, -1):
                return _become(node, layers.LayerNormalization(-1, shifted[1]), x)
    return None


def softmax(node: Node, upstream: Upstream) -> Node | None:
    """`exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s = x - max(x)`."""
    for operation, log in (("Div", False), ("Sub", True)):
        for first, second in upstream.operands(node.outputs[0], operation):
            total = upstream.input_of(second, layers.ElementwiseUnary("Log")) if log else second
            powers, axis = _reduced(upstream, total, "Sum") or ("", 0)
            shifted = upstream.input_of(powers, layers.ElementwiseUnary("Exp"))
            if first != (shifted if log else powers):
                continue
            for x, largest in upstream.operands(shifted, "Sub"):
                if _reduced(upstream, largest, "Max") == (x, axis):
                    return _become(node, layers.Softmax(axis, log), x)
    return None


def gelu(node: Node, upstream: Upstream) -> Node | None:
    """`x * (1 + erf(x / sqrt(2))) / 2`, with the halving in any place."""

    def gates(gate: str | None, x: str | None) -> bool:
        erf = _combined(upstream, gate, "Add", 1)
        scaled = upstream.input_of(erf, layers.ElementwiseUnary("Erf"))
        return x is not None and _divided(upstream, scaled, math.sqrt(2)) == x

    output = node.outputs[0]
    pairs: list[tuple[str | None, str | None]]
    pairs = [*upstream.operands(_divided(upstream, output, 2), "Mul")]
    for x, gate in upstream.operands(output, "Mul"):
        pairs += [(_divided(upstream, x, 2), gate), (x, _divided(upstream, gate, 2))]
    found = next((x for x, gate in pairs if gates(gate, x)), None)
    return _become(node, Activation("Gelu"), found) if found else None


def swish(node: Node, upstream: Upstream) -> Node | None:
    for x, gate in upstream.operands(node.outputs[0], "Mul"):
        if upstream.input_of(gate, Activation("Sigmoid")) == x:
            return _become(node, Activation("Swish"), x)
    return None


def hard_swish(node: Node, upstream: Upstream) -> Node | None:
    """`x * clip(x + 3, 0, 6) / 6`."""
    for x, gate in upstream.operands(_divided(upstream, node.outputs[0], 6), "Mul"):
        shifted = upstream.input_of(gate, Activation("BoundedReLu", 6, 0))
        if _combined(upstream, shifted, "Add", 3) == x:
            return _become(node, Activation("HardSwish"), x)
    return None
