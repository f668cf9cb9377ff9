"""What each primitive means. Floats are widened to float64, and rounded once at the end."""

from collections.abc import Iterator, Sequence
from functools import singledispatch

import numpy as np

from edgepool.ops import primitives as p
from edgepool.ops.errors import RowError
from edgepool.ops.reference.functions import apply, cast
from edgepool.ops.tensor import Array, Shape, Tensor, limits


def evaluate(step: p.Step, inputs: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return cast(np.asarray(compute(step.primitive, step.output, *inputs)), step.output.dtype)


@singledispatch
def compute(primitive: p.Primitive, output: Tensor, *inputs: Array) -> Array:
    raise NotImplementedError(type(primitive).__name__)


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


@compute.register
def _elementwise(primitive: p.Elementwise, output: Tensor, *inputs: Array) -> Array:
    registers = list(inputs)
    for i in primitive.program:
        arguments = [_wide(registers[register]) for register in i.arguments]
        registers.append(cast(apply(i.function, arguments, i.a, i.b), i.dtype))
    return registers[-1]


@compute.register
def _copy(primitive: p.Copy, output: Tensor, *inputs: Array) -> Array:
    flat = np.empty(output.size, output.dtype)
    for x, (strides, offset) in zip(inputs, primitive.places, strict=True):
        Tensor(output.storage, x.shape, strides, offset).over(flat)[...] = x
    return output.over(flat)


def _finish(primitive: p.Product, product: Array, addends: Sequence[Array]) -> Array:
    total = sum(addends, product)
    for function in primitive.activations:
        total = apply(function.name, [total], function.a, function.b)
    return total


def _taps(x: Array, window: p.Window, shape: Shape, fill: float) -> Iterator[Array]:
    """For each place in the window, the input that it sees at every output position."""
    axes = list(zip(window.kernel, window.strides, window.dilations, shape[1:3], strict=True))
    reach = [(kernel - 1) * dilation + (n - 1) * stride + 1 for kernel, stride, dilation, n in axes]
    pads = [
        (b, max(r - b - n, 0)) for b, r, n in zip(window.before, reach, x.shape[1:], strict=False)
    ]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    for place in np.ndindex(window.kernel):
        rows, columns = (
            slice(i * dilation, i * dilation + (n - 1) * stride + 1, stride)
            for i, (_, stride, dilation, n) in zip(place, axes, strict=True)
        )
        yield padded[:, rows, columns]


@compute.register
def _convolution(primitive: p.Convolution, output: Tensor, *inputs: Array) -> Array:
    x, weights, *addends = map(_wide, inputs)
    groups, depth = primitive.groups, weights.shape[3]
    by_tap = weights.reshape(groups, len(weights) // groups, -1, depth).transpose(2, 0, 3, 1)
    total = sum(
        seen.reshape(-1, groups, depth).swapaxes(0, 1) @ tap
        for seen, tap in zip(_taps(x, primitive.window, output.shape, 0), by_tap, strict=True)
    )
    return _finish(primitive, np.swapaxes(total, 0, 1).reshape(output.shape), addends)


@compute.register
def _matmul(primitive: p.MatMul, output: Tensor, *inputs: Array) -> Array:
    a, b, *addends = map(_wide, inputs)
    return _finish(primitive, a @ b, addends)


@compute.register
def _pooling(primitive: p.Pooling, output: Tensor, *inputs: Array) -> Array:
    x, window = inputs[0].astype(np.float64), primitive.window

    def total(values: Array, window: p.Window = window) -> Array:
        return np.asarray(sum(_taps(values, window, output.shape, 0)))

    ones = np.ones((1, *x.shape[1:3], 1))
    inside = count = total(ones)
    if primitive.counts_padding:
        padded = np.pad(
            ones, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)], "edge"
        )
        count = total(padded, p.Window(window.kernel, window.strides, window.dilations))
    match primitive.function:
        case "Max":
            pooled = np.full(output.shape, -np.inf)
            for seen in _taps(x, window, output.shape, -np.inf):
                pooled = np.maximum(pooled, seen)
        case "Average":
            pooled = total(x) / count
        case "L2":
            pooled = np.sqrt(total(x * x) / count)
        case "Response":
            pooled = x * (primitive.k + primitive.alpha * total(x * x)) ** -primitive.beta
    return np.where(inside > 0, pooled, 0)


@compute.register
def _reduce(primitive: p.Reduce, output: Tensor, *inputs: Array) -> Array:
    x = _wide(inputs[0])
    lowest, highest = limits(x.dtype)
    match primitive.function:
        case "Sum":
            reduced = x.sum(1)
        case "Mean":
            reduced = x.sum(1) / x.shape[1]
        case "Product":
            reduced = x.prod(1)
        case "Max":
            reduced = x.max(1, initial=lowest)
        case "Min":
            reduced = x.min(1, initial=highest)
    return np.reshape(reduced, output.shape)


@compute.register
def _arg_reduce(primitive: p.ArgReduce, output: Tensor, *inputs: Array) -> Array:
    find = np.argmax if primitive.function == "Max" else np.argmin
    return np.asarray(find(inputs[0], axis=1, keepdims=True))


@compute.register
def _softmax(primitive: p.Softmax, output: Tensor, *inputs: Array) -> Array:
    x = _wide(inputs[0])
    shifted = x - x.max(1, keepdims=True)
    total = np.exp(shifted).sum(1, keepdims=True)
    return np.asarray(shifted - np.log(total) if primitive.log else np.exp(shifted) / total)


@compute.register
def _unit_length(primitive: p.UnitLength, output: Tensor, *inputs: Array) -> Array:
    x = _wide(inputs[0])
    length = np.sqrt(np.maximum((x * x).sum(1, keepdims=True), primitive.eps))
    return np.where(length == 0, 0, x / length)


@compute.register
def _standardise(primitive: p.Standardise, output: Tensor, *inputs: Array) -> Array:
    x, scale, shift = map(_wide, inputs)
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + primitive.eps)
    return np.asarray(standard * scale[:, None] + shift[:, None])


@compute.register
def _gather(primitive: p.Gather, output: Tensor, *inputs: Array) -> Array:
    data, indices = inputs
    length = data.shape[2]
    if ((indices < -length) | (indices >= length)).any():
        raise index_error(length)
    return np.stack([np.take(d, i, axis=1) for d, i in zip(data, indices, strict=True)])


def index_error(length: int) -> RowError:
    """What every backend raises for an index outside an axis."""
    return RowError(f"an index is outside the {length:,} entries that it picks from")
