"""Primitives that several layers lower to, held against the reference directly."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgepool.ops.compiler import primitives as p
from edgepool.ops.layers import Layer
from tests.ops.kernels.harness import TAILS, Fixed, check, normal, seeds
from tests.ops.kernels.test_products import fits, paddings, pairs, threads

BYTES = st.sampled_from([("int8", "int8"), ("uint8", "uint8"), ("uint8", "int32")])


class Bare(Layer):
    def __init__(self, primitive, shape, dtype=None):
        self.step = primitive, shape, dtype

    def lower(self, lowering, *inputs):
        primitive, shape, dtype = self.step
        return lowering.emit(primitive, inputs, shape, dtype)


def slide(sides, kernel, strides, dilations, padding):
    """The window, and the sides of the output."""
    axes = zip(sides, kernel, strides, dilations, padding, strict=True)
    outputs = [(n + sum(pads) - (k - 1) * d - 1) // s + 1 for n, k, s, d, pads in axes]
    return p.Window(kernel, strides, dilations, *zip(*padding, strict=True)), outputs


def any_bytes(rng, dtype, *shape):
    """Half of them at the limits, where a sum of pairs would saturate."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(low, high + 1, shape)
    return np.where(rng.random(shape) < 0.5, rng.choice([low, high], shape), values).astype(dtype)


def check_integers(
    backend, rng, types, x_shape, w_shape, groups, window, sides, weight_zero, threads=1
):
    (element, result), outputs = types, w_shape[0]
    low, high = np.iinfo(element).min, np.iinfo(element).max
    zeros = int(rng.integers(low, high)), weight_zero, int(rng.integers(low + 9, high - 9))
    primitive = p.IntegerConvolution(window, groups, *zeros, low + 3, high - 2)
    # Scales that are powers of two make ties, which must go to the even side.
    scale = 2.0 ** -rng.integers(7, 11, outputs) * rng.choice([1, 0.77], outputs)
    constants = (
        any_bytes(rng, "int8", *w_shape),
        rng.integers(-9999, 9999, outputs, np.int32),
        scale.astype(np.float32),
    )
    layer = Bare(primitive, (x_shape[0], *sides, outputs), result)
    check(
        backend, layer, any_bytes(rng, element, *x_shape), *map(Fixed, constants), threads=threads
    )


@given(
    pairs(1, 11),
    pairs(1, 3),
    pairs(1, 2),
    pairs(1, 2),
    paddings,
    st.tuples(st.integers(1, 2), st.integers(1, 21), st.integers(1, 40)),
    BYTES,
    st.sampled_from([0, 0, -27]),
    threads,
    seeds,
)
def test_integer_convolution(
    fast_backend,
    sides,
    kernel,
    strides,
    dilations,
    padding,
    channels,
    types,
    weight_zero,
    threads,
    seed,
):
    assume(fits(sides, kernel, dilations, padding))
    (groups, inputs, outputs), rng = channels, np.random.default_rng(seed)
    shapes = (2, *sides, groups * inputs), (groups * outputs, *kernel, inputs)
    window = slide(sides, kernel, strides, dilations, padding)
    check_integers(fast_backend, rng, types, *shapes, groups, *window, weight_zero, threads)


@given(
    pairs(1, 11),
    st.sampled_from([1, 2]),
    pairs(1, 2),
    paddings,
    st.integers(2, 70),
    BYTES,
    st.sampled_from([0, 90]),
    seeds,
)
def test_integer_depthwise(
    fast_backend, sides, stride, dilations, padding, channels, types, weight_zero, seed
):
    assume(fits(sides, (3, 3), dilations, padding))
    shapes, rng = ((2, *sides, channels), (channels, 3, 3, 1)), np.random.default_rng(seed)
    window = slide(sides, (3, 3), (stride, stride), dilations, padding)
    check_integers(fast_backend, rng, types, *shapes, channels, *window, weight_zero)


def test_every_tail_of_an_integer_product(fast_backend):
    rng = np.random.default_rng(0)
    for n in TAILS:
        rows, depth = n % 19 + 1, 68 - n
        shapes = (1, 1, rows, depth), (n, 1, 1, depth)
        check_integers(
            fast_backend, rng, ("int8", "int8"), *shapes, 1, p.Window((1, 1)), (1, rows), 0
        )


@pytest.mark.parametrize("inner", [1, 21])
@pytest.mark.parametrize("result", ["float32", "uint8"])
def test_resample(fast_backend, inner, result):
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 300, (2, 7, inner)).astype(np.float32)
    places, weights = (
        rng.integers(0, 7, (19, 2), np.int32),
        rng.choice(np.float32([0.25, 0.5, 0.3]), (19, 2)),
    )
    check(
        fast_backend, Bare(p.Resample(), (2, 19, inner), result), x, Fixed(places), Fixed(weights)
    )


@pytest.mark.parametrize("function", ["Sum", "Product"])
@pytest.mark.parametrize("inner", [1, 21])
def test_accumulate(fast_backend, function, inner):
    x = normal(np.random.default_rng(0), 2, 9, inner, specials=2)
    check(fast_backend, Bare(p.Accumulate(function), x.shape), x)


@given(st.integers(1, 60), st.integers(1, 60), st.booleans(), seeds)
def test_top_k_with_ties_and_nan(fast_backend, length, k, largest, seed):
    x = np.round(2 * normal(np.random.default_rng(seed), 3, length, specials=5))
    check(fast_backend, Bare(p.TopK(largest), (3, min(k, length)), "int32"), x)


@given(st.integers(1, 60), st.integers(1, 20), seeds)
def test_suppression(fast_backend, count, limit, seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 12, (2, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(0, 9, corners.shape)], 2).astype(
        np.float32
    )
    scores = np.round(normal(rng, 2, 3, count), 1)
    check(fast_backend, Bare(p.Suppress(0.3, -0.55), (2, 3, limit), "int32"), boxes, scores)


@pytest.mark.parametrize("function", ["Replace", "Add", "Maximum"])
def test_scatter_with_repeated_indices(fast_backend, function):
    rng = np.random.default_rng(0)
    x, updates = normal(rng, 2, 5, 19), normal(rng, 2, 8, 19, specials=3)
    check(fast_backend, Bare(p.Scatter(function), x.shape), x, rng.integers(-5, 5, (2, 8)), updates)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("entries", ["uint8", "float32"])
def test_a_table_of_256(fast_backend, dtype, entries):
    rng = np.random.default_rng(0)
    table = Fixed(rng.permutation(256).reshape(1, 1, 256, 1), entries)
    for n in (*TAILS, 1000):
        check(fast_backend, Bare(p.Gather(), (1, 1, n, 1)), table, any_bytes(rng, dtype, 1, n))
