import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgepool.ops.layers import Normalization, Pooling2d
from tests.ops.kernels.harness import TAILS, check, in_layout, layouts, normal, seeds
from tests.ops.kernels.test_products import fits, paddings, pairs, threads


@pytest.mark.parametrize("pool", ["Max", "Average", "L2"])
@given(
    pairs(1, 40),
    pairs(1, 4),
    pairs(1, 3),
    pairs(1, 2),
    paddings,
    st.sampled_from([1, 3, 19, 70]),
    st.sampled_from(["Floor", "Ceiling"]),
    st.sampled_from(["Exclude", "IgnoreValue"]),
    layouts,
    threads,
    seeds,
)
def test_pooling(
    fast_backend,
    pool,
    sides,
    kernel,
    strides,
    dilations,
    padding,
    channels,
    rounding,
    method,
    layout,
    threads,
    seed,
):
    assume(fits(sides, kernel, dilations, padding))
    x = in_layout(normal(np.random.default_rng(seed), 2, *sides, channels, specials=3), layout)
    layer = Pooling2d(pool, kernel, strides, dilations, padding, rounding, method, layout)
    check(fast_backend, layer, x, threads=threads)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_every_tail_of_width_and_channels(fast_backend, layout, dtype):
    rng, layer = (
        np.random.default_rng(0),
        Pooling2d("Max", (3, 3), (2, 2), (), "SameUpper", layout=layout),
    )
    for n in TAILS:
        shape = (1, 2, 4, n) if layout == "NCHW" else (1, 4, 3, n)
        check(fast_backend, layer, rng.integers(-128, 128, shape).astype(dtype))


@given(
    pairs(1, 12),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from([0.5, 0.75, 1, 0.6]),
    st.sampled_from(["Across", "Within"]),
    layouts,
    st.booleans(),
    seeds,
)
def test_local_response(fast_backend, sides, channels, size, beta, channel, layout, exact, seed):
    x = in_layout(normal(np.random.default_rng(seed), 2, *sides, channels, specials=2), layout)
    check(fast_backend, Normalization(size, 0.3, beta, 2.0, channel, layout, exact), x)
