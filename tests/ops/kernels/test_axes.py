import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgepool.ops import layers
from edgepool.ops.layers import ArgMinMax, L2Normalization, Reduce, Softmax
from tests.ops.kernels.harness import TAILS, Fixed, check, execute, normal, seeds

ALONG_AXIS_1 = [
    *(Reduce(function, (1,)) for function in ("Sum", "Mean", "Max", "Min", "L2")),
    ArgMinMax("Max", 1),
    ArgMinMax("Min", 1, "int64", last=True),
    Softmax(1),
    Softmax(1, log=True),
    L2Normalization(),
]
shapes = st.tuples(st.integers(1, 4), st.integers(1, 150), st.sampled_from([1, 1, 2, 17, 300]))


@pytest.mark.parametrize("layer", ALONG_AXIS_1, ids=str)
@given(shapes, st.integers(0, 3), st.sampled_from([1, 3]), seeds)
def test_along_an_axis(fast_backend, layer, shape, specials, threads, seed):
    x = normal(np.random.default_rng(seed), *shape, specials=specials)
    check(fast_backend, layer, x, threads=threads, terms=int(isinstance(layer, Reduce)))


@pytest.mark.parametrize("layer", ALONG_AXIS_1, ids=str)
def test_every_tail_length(fast_backend, layer):
    rng = np.random.default_rng(0)
    for n in TAILS:
        check(fast_backend, layer, normal(rng, 3, n) - 3)
        check(fast_backend, layer, normal(rng, 1, 5, n) + 3)


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "uint8"])
@pytest.mark.parametrize("inner", [1, 5])
def test_ties_and_whole_numbers(fast_backend, dtype, inner):
    x = np.random.default_rng(0).integers(1, 4, (3, 45, inner)).astype(dtype)
    for layer in (ArgMinMax("Max", 1), Reduce("Sum", (1,)), Reduce("Min", (1,))):
        check(fast_backend, layer, x)
    check(fast_backend, Reduce("Product", (1,)), x[:, :9])


@given(shapes, st.sampled_from([-1, 1]), st.booleans(), seeds)
def test_layer_normalization(fast_backend, shape, axis, is_fixed, seed):
    rng = np.random.default_rng(seed)
    x, affine = normal(rng, *shape, specials=1), [normal(rng, *shape[axis:]) for _ in range(2)]
    layer = layers.LayerNormalization(axis, 1e-3)
    check(fast_backend, layer, x, *(map(Fixed, affine) if is_fixed else affine))


def test_layer_normalization_survives_a_large_mean(fast_backend):
    x = normal(np.random.default_rng(0), 4, 384) + 300
    check(fast_backend, layers.LayerNormalization(), x, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1_000_000, 1), (1, 300_000, 3)])
def test_a_long_sum_does_not_drift(fast_backend, shape):
    check(fast_backend, Reduce("Mean", (1,)), np.full(shape, 0.1, np.float32))


@pytest.mark.parametrize("eps", [0.0, 1e-12])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_zero_vector_gives_zeros(backend, eps, layout):
    layer, x = L2Normalization(eps, layout), np.zeros((2, 3, 4, 5), np.float32)
    assert not execute(backend, lambda add, x: add(layer, x), [x])[0].any()
