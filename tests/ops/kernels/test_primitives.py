"""Primitives that several layers lower to, held against the reference directly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgepool.ops.compiler import primitives as p
from edgepool.ops.layers import Layer
from tests.ops.kernels.harness import Fixed, check, normal, seeds


class Bare(Layer):
    def __init__(self, primitive, shape, dtype=None):
        self.step = primitive, shape, dtype

    def lower(self, lowering, *inputs):
        primitive, shape, dtype = self.step
        return lowering.emit(primitive, inputs, shape, dtype)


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
