"""The specification of each primitive in plain NumPy, for `reference` and for folding constants.

Floats are widened to float64, and rounded once at the end.
"""

from collections.abc import Iterator, Sequence
from functools import singledispatch

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.functions import UNWIDENED, apply, cast
from edgepool.ops.compiler.tensor import Array, Shape, Tensor, limits
from edgepool.ops.errors import RowError


def evaluate(op: p.Op, inputs: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return cast(np.asarray(compute(op.primitive, op.output, *inputs)), op.output.dtype)


@singledispatch
def compute(primitive: p.Primitive, output: Tensor, *inputs: Array) -> Array:
    raise NotImplementedError(type(primitive).__name__)


def _wide(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


@compute.register
def _elementwise(primitive: p.Elementwise, output: Tensor, *inputs: Array) -> Array:
    registers = list(inputs)
    for i in primitive.program:
        given = [registers[register] for register in i.arguments]
        result = apply(
            i.function, given if i.function in UNWIDENED else [*map(_wide, given)], i.a, i.b
        )
        own = result if result.dtype.kind == "b" else cast(result, given[-1].dtype)
        registers.append(cast(own, i.dtype))
    return registers[-1]


@compute.register
def _copy(primitive: p.Copy, output: Tensor, *inputs: Array) -> Array:
    flat = np.empty(output.size, output.dtype)
    for x, (strides, offset) in zip(inputs, primitive.places, strict=True):
        Tensor(output.storage, x.shape, strides, offset).over(flat)[...] = x
    return output.over(flat)


def _finish(primitive: p.FloatProduct, product: Array, addends: Sequence[Array]) -> Array:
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
    total = _convolve(x, weights, primitive.window, primitive.groups, output.shape)
    return _finish(primitive, total, addends)


@compute.register
def _integer_convolution(primitive: p.IntegerConvolution, output: Tensor, *inputs: Array) -> Array:
    x, weights, bias, scale = inputs
    x = x.astype(np.float64) - primitive.input_zero  # float64 holds these sums exactly.
    weights = weights.astype(np.float64) - primitive.weight_zero
    total = _convolve(x, weights, primitive.window, primitive.groups, output.shape) + bias
    total = total.astype(np.int64).astype(np.int32)
    if output.dtype == np.int32:
        return total
    requantised = np.rint(total.astype(np.float32) * scale)
    return np.asarray(np.clip(requantised + primitive.output_zero, primitive.low, primitive.high))


def _convolve(x: Array, weights: Array, window: p.Window, groups: int, shape: Shape) -> Array:
    depth = weights.shape[3]
    by_tap = weights.reshape(groups, len(weights) // groups, -1, depth).transpose(2, 0, 3, 1)
    total = sum(
        seen.reshape(-1, groups, depth).swapaxes(0, 1) @ tap
        for seen, tap in zip(_taps(x, window, shape, 0), by_tap, strict=True)
    )
    return np.swapaxes(total, 0, 1).reshape(shape)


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
    _check_indices(indices, data.shape[2])
    return np.stack([np.take(d, i, axis=1) for d, i in zip(data, indices, strict=True)])


@compute.register
def _scatter(primitive: p.Scatter, output: Tensor, *inputs: Array) -> Array:
    data, indices, updates = inputs
    _check_indices(indices, data.shape[1])
    result = data.copy()
    places = np.arange(len(data))[:, None], indices
    if primitive.function == "Replace":
        result[places] = updates
    else:
        combine = {"Add": np.add, "Mul": np.multiply, "Maximum": np.maximum, "Minimum": np.minimum}
        combine[primitive.function].at(result, places, updates)
    return result


@compute.register
def _accumulate(primitive: p.Accumulate, output: Tensor, *inputs: Array) -> Array:
    x = _wide(inputs[0])
    return x.cumsum(1) if primitive.function == "Sum" else x.cumprod(1)


@compute.register
def _resample(primitive: p.Resample, output: Tensor, *inputs: Array) -> Array:
    x, places, weights = inputs
    rounds = output.dtype.kind in "iu"
    x = x if rounds else _wide(x)
    total = sum(x[:, at] * by[:, None] for at, by in zip(places.T, weights.T, strict=True))
    return np.rint(total) if rounds else np.asarray(total)


@compute.register
def _top_k(primitive: p.TopK, output: Tensor, *inputs: Array) -> Array:
    (x,) = inputs
    if primitive.largest:  # Sorting the reversed values upwards keeps ties in order when undone.
        order = x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
    else:
        order = np.argsort(x, kind="stable")
    return np.asarray(order[:, : output.shape[1]])


@compute.register
def _suppress(primitive: p.Suppress, output: Tensor, *inputs: Array) -> Array:
    kept = np.full(output.shape, -1)
    for image, label in np.ndindex(output.shape[:2]):
        boxes, scores = inputs[0][image], inputs[1][image, label]
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        order = np.argsort(-scores, kind="stable")
        left = order[scores[order] > np.float32(primitive.threshold)]
        for place in range(output.shape[2]):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept[image, label, place] = best
            low = np.maximum(boxes[left, :2], boxes[best, :2])
            high = np.minimum(boxes[left, 2:], boxes[best, 2:])
            shared = np.maximum(high - low, 0).prod(1)
            overlap = shared / (areas[left] + areas[best] - shared)
            left = left[~((shared > 0) & (overlap > np.float32(primitive.overlap)))]
    return kept


@compute.register
def _trees(primitive: p.Trees, output: Tensor, *inputs: Array) -> Array:
    x, branches, thresholds, roots, values, targets = inputs
    combine, start = (np.add, 0.0) if primitive.function == "Sum" else (np.maximum, -np.inf)
    totals = np.full(output.shape, start)
    for root in roots:
        nodes = np.full(len(x), root)
        while len(rows := np.flatnonzero(nodes < len(branches))):
            feature, yes, no = branches[nodes[rows]].T
            nodes[rows] = np.where(x[rows, feature] <= thresholds[nodes[rows]], yes, no)
        leaves = nodes - len(branches)
        places = np.arange(len(x))[:, None], targets[leaves, None] + np.arange(values.shape[1])
        totals[places] = combine(totals[places], values[leaves])
    return totals


def _check_indices(indices: Array, length: int) -> None:
    if indices.min() < -length or indices.max() >= length:
        raise index_error(length)


def index_error(length: int) -> RowError:
    """What every backend raises for an index outside an axis."""
    return RowError(f"an index is outside the {length:,} entries that it picks from")
