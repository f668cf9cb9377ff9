"""Ops that between them reach every form of every kernel, and the devices to plan them for."""

import numpy as np

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import FLOAT32, Tensor
from edgepool.ops.opencl.codegen.launch import Hardware
from tests.support.draws import RANDOM

SMALL_GPU = {"group_limit": 256, "local_bytes": 32768, "allocation_limit": 2**28}
HARDWARE = {
    "desktop": Hardware(is_cpu=False, units=1, lanes=4, local_is_dedicated=True, **SMALL_GPU),
    "mali": Hardware(
        is_cpu=False, units=4, lanes=4, local_is_dedicated=False, has_dot=True, **SMALL_GPU
    ),
    "avx2": Hardware(is_cpu=True, units=2, lanes=8, local_is_dedicated=False, **SMALL_GPU),
    "avx512": Hardware(is_cpu=True, units=2, lanes=16, local_is_dedicated=False, **SMALL_GPU),
}
RELU, BOOL = p.Function("ReLu"), np.dtype(bool)


def values(shape, dtype=FLOAT32, random=RANDOM):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return random.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.itemsize > 1:  # These serve as indices too.
        return random.integers(-5 if dtype.kind == "i" else 0, 5, shape, dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def given(*shape, dtype=FLOAT32):
    return Tensor.new(dtype, shape)


def constant(*shape, dtype=FLOAT32):
    return Tensor.of(values(shape, dtype))


def op(primitive, inputs, shape, dtype=None):
    return p.Op("case", primitive, tuple(inputs), Tensor.new(dtype or inputs[0].dtype, shape))


def slid(shape, kernel, stride=1, dilation=1, pad=0):
    """A square window, and the output's shape without its channels."""
    span = (kernel - 1) * dilation + 1
    sides = [(side + 2 * pad - span) // stride + 1 for side in shape[1:3]]
    return p.Window(*((n, n) for n in (kernel, stride, dilation, pad, pad))), (shape[0], *sides)


def convolution(shape, outputs, kernel, groups=1, residual=False, weights=constant, **sliding):
    window, sides = slid(shape, kernel, **sliding)
    factors = given(*shape), weights(outputs, shape[3] // groups, kernel, kernel).moved(1, -1)
    addends = constant(outputs), *[given(*sides, outputs)] * residual
    return op(p.Convolution((RELU,), window, groups), [*factors, *addends], (*sides, outputs))


def quantised(shape, outputs, kernel, dtype, result, groups=1, weight_zero=-3, **sliding):
    window, sides = slid(shape, kernel, **sliding)
    inputs = [
        given(*shape, dtype=dtype),
        constant(outputs, kernel, kernel, shape[3] // groups, dtype="int8"),
        constant(outputs, dtype="int32"),
        Tensor.of(np.abs(values(outputs)) / 512),
    ]
    primitive = p.IntegerConvolution(window, groups, 7, weight_zero, 11, 2, 120)
    return op(primitive, inputs, (*sides, outputs), result)


def matmul(a, b, *activations):
    shape = *a.shape[:-1], b.shape[-1]
    return op(p.MatMul(activations), [a, b, constant(shape[-1])], shape)


def pooling(function, shape, kernel, dtype=FLOAT32, counts_padding=False, **sliding):
    window, sides = slid(shape, kernel, **sliding)
    primitive = p.Pooling(function, window, counts_padding, k=2.0, alpha=0.1, beta=0.75)
    return op(primitive, [given(*shape, dtype=dtype)], (*sides, shape[3]))


def along(primitive, shape, dtype=FLOAT32, result=None):
    constants = [constant(shape[1])] * 2 * isinstance(primitive, p.Standardise)
    length = 1 if isinstance(primitive, p.Reduce | p.ArgReduce) else shape[1]
    inputs = [given(*shape, dtype=dtype), *constants]
    return op(primitive, inputs, (shape[0], length, shape[2]), result)


def elementwise(inputs, *program):
    instructions = tuple(p.Instruction(name, used, np.dtype(to)) for name, used, to in program)
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    views = [x.broadcast(shape) for x in inputs]
    return op(p.Elementwise(instructions), views, shape, instructions[-1].dtype)


def attention(heads, queries, keys, depth, columns, clears_nan=False):
    q, k, v = (
        given(n, heads, d).moved(1, 0)
        for n, d in [(queries, depth), (keys, depth), (keys, columns)]
    )
    mask = given(keys).broadcast((heads, queries, keys))
    output = given(queries, heads, columns).moved(1, 0)
    return p.Op("case", p.Attention(0.25, clears_nan), (q, k.moved(1, 2), v, mask), output)


def resample(shape, count, result):
    places = Tensor.of(RANDOM.integers(0, shape[1], (count, 2)), "int32")
    inputs = [given(*shape), places, Tensor.of(values((count, 2)) * 40)]
    return op(p.Resample(), inputs, (shape[0], count, shape[2]), result)


def scatter(function, dtype):
    inputs = [given(2, 7, 3, dtype=dtype), given(2, 9, dtype="int64"), given(2, 9, 3, dtype=dtype)]
    return op(p.Scatter(function), inputs, (2, 7, 3))


def joined(rows, left, right):
    places = ((left + right, 1), 0), ((left + right, 1), left)
    return op(
        p.Copy(places), [given(rows, left), given(right, rows).moved(0, 1)], (rows, left + right)
    )


CASES = {
    "convolution": convolution((2, 13, 11, 8), 36, 3, residual=True, stride=2, pad=1),
    "convolution of a photo": convolution((1, 15, 14, 3), 7, 5, dilation=2, pad=3),
    "pointwise convolution": convolution((1, 12, 11, 20), 132, 1),
    "grouped convolution": convolution((1, 6, 7, 12), 24, 2, groups=3),
    "convolution by given weights": convolution((1, 5, 5, 4), 6, 3, groups=2, weights=given),
    "winograd": convolution((2, 6, 9, 16), 48, 3, residual=True, pad=1),
    "winograd of odd channels": convolution((1, 7, 6, 17), 19, 3),
    "depthwise": convolution((2, 25, 21, 16), 16, 3, groups=16, residual=True, pad=1),
    "strided depthwise": convolution((1, 37, 35, 9), 9, 5, groups=9, stride=2, pad=2),
    "small depthwise": convolution((1, 9, 8, 5), 5, 3, groups=5, dilation=2, pad=1),
    "quantised convolution": quantised((1, 9, 7, 8), 12, 3, "uint8", "uint8", pad=1),
    "quantised product": quantised((1, 1, 5, 19), 9, 1, "int8", "int32"),
    "dot products": quantised((1, 9, 7, 8), 45, 3, "uint8", "int32", weight_zero=0, pad=1),
    "grouped dot products": quantised((1, 3, 5, 24), 16, 1, "int8", "int8", 2, 0),
    "quantised depthwise": quantised((2, 17, 15, 16), 16, 3, "int8", "int8", groups=16, pad=1),
    "product": matmul(given(9, 21), constant(35, 21).moved(0, 1), p.Function("Gelu")),
    "batched product": matmul(given(5, 3, 12).moved(0, 1), given(3, 20, 12).moved(1, 2)),
    "tiny products": matmul(given(7, 2, 3), given(7, 5, 3).moved(1, 2), RELU),
    "broadcast product": matmul(given(2, 3, 5, 8), constant(3, 8, 24).broadcast((2, 3, 8, 24))),
    "attention": attention(2, 9, 11, 32, 16),
    "tiled attention": attention(2, 70, 45, 20, 64),
    "tiled attention that clears NaN": attention(2, 70, 45, 20, 64, clears_nan=True),
    "attention of odd sizes": attention(3, 5, 6, 7, 19),
    "max pooling": pooling("Max", (2, 33, 29, 16), 3, stride=2, pad=1),
    "planar average": pooling("Average", (9, 31, 29, 1), 3, counts_padding=True, pad=1),
    "l2 pooling": pooling("L2", (1, 9, 8, 3), 2, dilation=2, pad=3),
    "planar l2 pooling": op(
        p.Pooling("L2", p.Window((3, 4), before=(2, 0), after=(3, 2))),
        [given(140, 1, 11, 1)],
        (140, 4, 10, 1),
    ),
    "max pooling of bytes": pooling("Max", (1, 47, 45, 32), 2, "int8", stride=2, pad=1),
    "local response": pooling("Response", (1, 23, 21, 16), 3, pad=1),
    "sum of rows": along(p.Reduce("Sum"), (3, 22000, 1)),
    "mean of columns": along(p.Reduce("Mean"), (5, 49, 268)),
    "integer mean": along(p.Reduce("Mean"), (3, 37, 5), "int8"),
    "maximum of halves": along(p.Reduce("Max"), (3, 37, 1), "float16"),
    "argmax of rows": along(p.ArgReduce("Max"), (66, 1000, 1), result="int64"),
    "argmax of columns": along(p.ArgReduce("Max"), (3, 73, 300), result="int32"),
    "argmin of byte columns": along(p.ArgReduce("Min"), (3, 300, 76), "uint8", "int32"),
    "softmax of rows": along(p.Softmax(log=False), (171, 384, 1)),
    "log softmax": along(p.Softmax(log=True), (3, 41, 7)),
    "unit columns": along(p.UnitLength(1e-12), (2, 70, 472)),
    "standardise": along(p.Standardise(1e-5), (171, 384, 1)),
    "chain": elementwise(
        [given(33, 512), given(33, 1), constant(512), Tensor.of(2, FLOAT32)],
        ("SqDiff", (0, 1), FLOAT32),
        ("Add", (4, 2), FLOAT32),
        ("Power", (5, 3), FLOAT32),
    ),
    "mixed types": elementwise(
        [given(528, 32, dtype=BOOL), given(32, 528, dtype="int64").moved(0, 1), given(32)],
        ("Cast", (1,), FLOAT32),
        ("Where", (0, 3, 2), FLOAT32),
        ("Cast", (4,), "float16"),
    ),
    "small integers": elementwise(
        [given(7, 3, dtype="int8"), given(3, dtype="int8")], ("Mod", (0, 1), "int8")
    ),
    "join": joined(260, 64, 68),
    "gather": op(p.Gather(), [given(2, 3, 6, 8), given(2, 5, dtype="int32")], (2, 3, 5, 8)),
    "look-up table": op(
        p.Gather(),
        [constant(1, 1, 256, 1, dtype="int8"), given(1, 99, dtype="int8")],
        (1, 1, 99, 1),
    ),
    "scatter": scatter("Replace", "float64"),
    "scatter of sums": scatter("Add", FLOAT32),
    "resample": resample((2, 5, 3), 9, FLOAT32),
    "resample to bytes": resample((2, 5, 3), 9, "int8"),
    "running sum": along(p.Accumulate("Sum"), (3, 17, 2)),
    "largest": op(p.TopK(largest=True), [given(3, 50)], (3, 7), "int32"),
    "smallest with ties": op(
        p.TopK(largest=False), [given(3, 20, dtype="int64")], (3, 20), "int32"
    ),
    "suppress": op(
        p.Suppress(0.05, -0.5), [given(2, 200, 4), given(2, 3, 200)], (2, 3, 150), "int32"
    ),
}
