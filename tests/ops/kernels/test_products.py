import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgepool.ops import layers
from edgepool.ops.layers import Activation, Convolution, ElementwiseBinary
from tests.ops.kernels.harness import (
    TAILS,
    Fixed,
    check,
    check_graph,
    in_layout,
    layouts,
    normal,
    seeds,
)

activations = st.sampled_from([None, Activation("BoundedReLu", 6, 0), Activation("HardSwish")])
threads = st.sampled_from([1, 3])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


paddings = st.tuples(pairs(0, 3), pairs(0, 3))


def fits(sides, kernel, dilations, padding):
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return all(span <= n + sum(p) for span, n, p in zip(spans, sides, padding, strict=True))


def test_every_tail_of_rows_columns_and_depth(fast_backend):
    rng = np.random.default_rng(0)
    for n in TAILS:
        m, k = n % 19 + 1, n % 7 + 1
        weights, bias = Fixed(normal(rng, k, n)), Fixed(normal(rng, n))
        check(fast_backend, layers.FullyConnected(), normal(rng, m, k), weights, bias)


@given(
    pairs(1, 70),
    st.sampled_from([1, 5, 64, 700]),
    st.booleans(),
    st.booleans(),
    activations,
    threads,
    seeds,
)
def test_fully_connected(
    fast_backend, sides, depth, transposed, is_fixed, activation, threads, seed
):
    rng, (rows, columns) = np.random.default_rng(seed), sides
    weights = normal(rng, columns, depth) if transposed else normal(rng, depth, columns)
    x, bias = normal(rng, rows, depth, 1, 1, specials=1), normal(rng, columns)
    given = (Fixed(weights), Fixed(bias)) if is_fixed else (weights, bias)
    check(fast_backend, layers.FullyConnected(transposed, activation), x, *given, threads=threads)


@given(
    st.sampled_from([((), (3,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((2, 3), (2, 1)), ((4,), ())]),
    st.tuples(*[st.integers(1, 37)] * 3),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([None, 0, 1]),
    seeds,
)
def test_batched_matmul(fast_backend, batches, sizes, transposed, fixed, seed):
    rng, (m, k, n) = np.random.default_rng(seed), sizes
    a = normal(rng, *batches[0], *((k, m) if transposed[0] else (m, k)))
    b = normal(rng, *batches[1], *((n, k) if transposed[1] else (k, n)))
    operands = [Fixed(x) if index == fixed else x for index, x in enumerate((a, b))]
    check(fast_backend, layers.MatMul(*transposed), *operands)


@given(
    pairs(1, 13),
    pairs(1, 4),
    pairs(1, 3),
    pairs(1, 2),
    paddings,
    st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 21)),
    layouts,
    st.booleans(),
    activations,
    threads,
    seeds,
)
def test_convolution(
    fast_backend,
    sides,
    kernel,
    strides,
    dilations,
    padding,
    channels,
    layout,
    is_fixed,
    activation,
    threads,
    seed,
):
    assume(fits(sides, kernel, dilations, padding))
    rng, (groups, inputs, outputs) = np.random.default_rng(seed), channels
    x = in_layout(normal(rng, 2, *sides, groups * inputs), layout)
    weights = in_layout(normal(rng, groups * outputs, *kernel, inputs), layout)
    layer = Convolution(strides, dilations, padding, groups, layout, activation)
    bias = Fixed(normal(rng, groups * outputs))
    check(fast_backend, layer, x, Fixed(weights) if is_fixed else weights, bias, threads=threads)


@given(
    pairs(1, 15),
    st.sampled_from([((3, 3), 1), ((3, 3), 2), ((5, 5), 2), ((1, 4), 1), ((2, 1), 3)]),
    pairs(1, 3),
    paddings,
    st.integers(2, 41),
    layouts,
    activations,
    threads,
    seeds,
)
def test_depthwise(
    fast_backend, sides, window, dilations, padding, channels, layout, activation, threads, seed
):
    (kernel, stride), rng = window, np.random.default_rng(seed)
    assume(fits(sides, kernel, dilations, padding))
    x = in_layout(normal(rng, 2, *sides, channels, specials=2), layout)
    weights = Fixed(in_layout(normal(rng, channels, *kernel, 1), layout))
    layer = Convolution((stride, stride), dilations, padding, channels, layout, activation)
    check(fast_backend, layer, x, weights, Fixed(normal(rng, channels)), threads=threads)


@pytest.mark.parametrize("multiplier", [1, 2, 5])
def test_depthwise_with_a_multiplier_and_a_residual(fast_backend, multiplier):
    def build(add, x, weights, residual):
        y = add(Convolution(padding="SameUpper", groups=19, layout="NHWC"), x, weights)
        return add(ElementwiseBinary("Add", Activation("ReLu")), y, residual)

    rng, outputs = np.random.default_rng(4), 19 * multiplier
    operands = normal(rng, 2, 5, 6, 19), Fixed(normal(rng, outputs, 3, 3, 1))
    check_graph(fast_backend, build, *operands, normal(rng, 2, 5, 6, outputs))


@pytest.mark.parametrize("groups", [1, 2])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(fast_backend, groups):
    rng = np.random.default_rng(1)
    x, weights = normal(rng, 2, 9, 11, 6, specials=6), normal(rng, 10, 3, 2, 6 // groups)
    layer = Convolution((1, 2), (), ((1, 1), (1, 0)), groups, "NHWC", Activation("ReLu"))
    check(fast_backend, layer, x, Fixed(weights))


@given(
    st.integers(1, 3),
    pairs(3, 23),
    st.sampled_from([3, 5]),
    paddings,
    pairs(30, 75),
    st.booleans(),
    activations,
    threads,
    seeds,
)
def test_wide_convolution_with_a_residual(
    fast_backend, images, sides, side, padding, channels, has_residual, activation, threads, seed
):
    """Wide enough for Winograd's method, where a backend has it."""
    assume(fits(sides, (side, side), (1, 1), padding))
    rng, (inputs, outputs) = np.random.default_rng(seed), channels
    shape = [n + sum(pads) - side + 1 for n, pads in zip(sides, padding, strict=True)]

    def build(add, x, weights, bias, residual):
        y = add(Convolution(padding=padding, layout="NHWC"), x, weights, bias)
        y = add(ElementwiseBinary("Add"), y, residual) if has_residual else y
        return add(activation, y) if activation else y

    weights = Fixed(normal(rng, outputs, side, side, inputs) / (side * inputs**0.5))
    operands = normal(rng, images, *sides, inputs), weights, Fixed(normal(rng, outputs))
    residual = normal(rng, images, *shape, outputs)
    kinds = check_graph(fast_backend, build, *operands, residual, threads=threads, atol=4e-5)
    assert kinds == ["Convolution"]


@pytest.mark.parametrize(
    ("sides", "kernel", "inputs", "pad"),
    [((64, 70), 7, 3, 3), ((66, 64), 6, 3, 2), ((33, 40), 3, 48, 1), ((40, 40), 3, 64, 0)],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_large_strided_convolution(fast_backend, sides, kernel, inputs, pad, layout):
    rng = np.random.default_rng(3)
    x, weights = normal(rng, 2, *sides, inputs), normal(rng, 128, kernel, kernel, inputs)
    layer = Convolution((2, 2), (), ((pad, pad),) * 2, 1, layout, Activation("ReLu"))
    check(fast_backend, layer, in_layout(x, layout), Fixed(in_layout(weights, layout)), atol=4e-5)


@pytest.mark.parametrize(("kernel", "threads"), [(3, 3), (4, 1), (5, 3)])
def test_each_size_of_strided_window_on_many_channels(kernel, threads):
    """Winograd's phases have equally many taps in an even window, and not in an odd one."""
    rng = np.random.default_rng(5)
    x, weights = normal(rng, 1, 49, 47, 67), normal(rng, 100, kernel, kernel, 67)
    layer = Convolution((2, 2), (), ((1, 2), (2, 1)), 1, "NHWC")
    check("neon", layer, x, Fixed(weights), threads=threads, atol=4e-5)


def test_a_deep_convolution_is_summed_in_slices(fast_backend):
    rng = np.random.default_rng(2)
    for kernel, inputs in (((3, 2), 300), ((2, 1), 2100)):
        layer = Convolution((2, 1), (), ((1, 1), (0, 1)), 1, "NHWC", Activation("ReLu"))
        weights, bias = Fixed(normal(rng, 70, *kernel, inputs)), Fixed(normal(rng, 70))
        check(fast_backend, layer, normal(rng, 1, 5, 4, inputs), weights, bias)


@given(
    pairs(1, 30),
    st.sampled_from([1, 2]),
    st.integers(1, 2),
    st.integers(1, 20),
    st.integers(2, 150),
    st.booleans(),
    activations,
    threads,
    seeds,
)
def test_inverted_residual(
    fast_backend, sides, stride, dilation, narrow, wide, expands, activation, threads, seed
):
    narrow = narrow if expands else wide
    pointwise = Convolution(layout="NHWC", activation=activation)
    depthwise = Convolution((stride,) * 2, (dilation,) * 2, "SameUpper", wide, "NHWC", activation)

    def build(add, x):
        rng = np.random.default_rng(seed)
        y = add(pointwise, x, normal(rng, wide, 1, 1, narrow), normal(rng, wide)) if expands else x
        y = add(depthwise, y, normal(rng, wide, 3, 3, 1), normal(rng, wide))
        y = add(Convolution(layout="NHWC"), y, normal(rng, narrow, 1, 1, wide))
        return add(ElementwiseBinary("Add"), y, x) if stride == 1 else y

    x = normal(np.random.default_rng(seed + 1), 2, *sides, narrow, specials=1)
    check_graph(fast_backend, build, x, threads=threads)


@given(
    pairs(1, 70),
    pairs(2, 40),
    st.sampled_from([None, "keys", "all", "transposed"]),
    st.sampled_from(["Mul", "Div"]),
    threads,
    seeds,
)
def test_attention(fast_backend, lengths, depths, masking, scaling, threads, seed):
    rng, (queries, keys), heads = (
        np.random.default_rng(seed),
        lengths,
        layers.Transpose((0, 2, 1, 3)),
    )

    def build(add, q, k, v, mask):
        scores = add(layers.MatMul(transpose_b=True), add(heads, q), add(heads, k))
        scores = add(ElementwiseBinary(scaling), scores, np.array(1.7, np.float32))
        mask = add(layers.Transpose(), mask) if masking == "transposed" else mask
        scores = add(ElementwiseBinary("Add"), scores, mask) if masking else scores
        return add(heads, add(layers.MatMul(), add(layers.Softmax(), scores), add(heads, v)))

    shape = {"all": (2, 3, queries, keys), "transposed": (keys, queries)}.get(
        masking, (2, 1, 1, keys)
    )
    mask = np.where(rng.random(shape) < 0.2, -1e30, normal(rng, *shape)).astype(np.float32)
    q, k = (normal(rng, 2, n, 3, depths[0]) for n in lengths)
    check_graph(
        fast_backend, build, q, k, normal(rng, 2, keys, 3, depths[1]), mask, threads=threads
    )


def test_attention_whose_queries_and_keys_are_scaled_first(fast_backend):
    def build(add, x):
        q, k, v = (
            add(layers.Transpose((0, 2, 1, 3)), y)
            for y in (x, add(layers.Activation("ReLu"), x), x)
        )
        q = add(ElementwiseBinary("Mul"), q, np.array(0.7, np.float32))
        k = add(ElementwiseBinary("Mul"), k, np.array(-0.3, np.float32))
        scores = add(layers.MatMul(transpose_b=True), q, k)
        return add(layers.MatMul(), add(layers.Softmax(), scores), v)

    check_graph(fast_backend, build, normal(np.random.default_rng(0), 2, 9, 3, 8))


@pytest.mark.parametrize(("depth", "keys"), [(5, 7), (32, 45)])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_attention_whose_softmax_is_nan_in_some_rows(fast_backend, depth, keys, is_guarded):
    def build(add, q, k, v, mask):
        scores = add(ElementwiseBinary("Add"), add(layers.MatMul(transpose_b=True), q, k), mask)
        weights = add(layers.Softmax(), scores)
        if is_guarded:
            is_number = add(ElementwiseBinary("Equal"), weights, weights)
            is_nan = add(layers.ElementwiseUnary("Not"), is_number)
            weights = add(layers.Where(), is_nan, np.array(0, np.float32), weights)
        return add(layers.MatMul(), weights, v)

    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, 3, n, depth) for n in (9, keys, keys))
    mask = np.zeros((9, keys), np.float32)
    mask[0], mask[1, :-1], mask[2, 1:] = -np.inf, -np.inf, -np.inf
    mask[3, 0], mask[4, -1], mask[5, 0], mask[6, -1] = np.inf, np.inf, np.nan, np.nan
    k[1, 2, 0] = v[1, 2, 3] = np.nan
    assert check_graph(fast_backend, build, q, k, v, mask) == ["Attention"]
