import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from edgepool.ops import layers
from edgepool.ops.compiler.formulas import ACTIVATIONS, FORMULAS
from edgepool.ops.layers import Activation, ElementwiseBinary, ElementwiseUnary
from tests.ops.kernels.harness import TAILS, Fixed, check, check_graph, execute, normal, seeds

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 12, 1201), [88.7, 89]])
FLOATS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan, np.inf, -np.inf]]).astype(np.float32)
EDGES = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 7, 10.3, 1e-20, 1e20, np.inf, np.nan], np.float32)
EDGES = np.concatenate([EDGES, -EDGES])


def named(arity, kinds):
    return [
        name
        for name, formula in FORMULAS.items()
        if formula.arity == arity and set(kinds) & set(formula.kinds) and name != "Cast"
    ]


@pytest.mark.parametrize("function", named(1, "f"))
def test_function_over_the_whole_range(fast_backend, function):
    def build(add, x):
        has_parameters = function in ACTIVATIONS
        return add(
            Activation(function, 1.5, -0.75) if has_parameters else ElementwiseUnary(function), x
        )

    x = FLOATS[~(np.abs(FLOATS) > 1e4)] if function in ("Sin", "Cos", "Tan") else FLOATS
    actual, expected = (execute(name, build, [x])[0] for name in (fast_backend, "reference"))
    # These subtract nearly equal numbers somewhere, and there only the absolute error is small.
    cancels = function in ("Gelu", "TanhGelu", "Linear", "HardSigmoid")
    np.testing.assert_allclose(actual, expected, rtol=3e-6, atol=2e-6 if cancels else 1e-35)


@pytest.mark.parametrize("operation", named(2, "f"))
def test_binary_operation_on_every_pair_of_edge_values(fast_backend, operation):
    check(fast_backend, ElementwiseBinary(operation), EDGES[:, None], EDGES, rtol=3e-6, atol=0)


def test_power_is_accurate_up_to_the_limits_of_float32(fast_backend):
    base = np.geomspace(1e-3, 1e3, 500, dtype=np.float32)[:, None]
    exponent = np.linspace(-12, 12, 97, dtype=np.float32)
    check(fast_backend, ElementwiseBinary("Power"), base, exponent, rtol=3e-6, atol=0)


@pytest.mark.parametrize(("dtype", "kind"), [("int32", "i"), ("int64", "i"), ("uint8", "u")])
def test_integer_operations_wrap_and_never_trap(fast_backend, dtype, kind):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([low, high, 0, 1, 2, 3, 7, 9, 100, -1, -2, -7]).astype(dtype)
    for operation in named(2, kind):
        check(fast_backend, ElementwiseBinary(operation), values[:, None], values)
    for operation in named(1, kind):
        check(fast_backend, ElementwiseUnary(operation), values)


def test_logic(fast_backend):
    truth = np.array([False, True])
    for operation in named(2, "b"):
        check(fast_backend, ElementwiseBinary(operation), truth[:, None], truth)
    check(fast_backend, ElementwiseUnary("Not"), truth)
    check(fast_backend, layers.Where(), truth[:, None], EDGES, -EDGES)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "float16"])
def test_casts_saturate_from_floats(fast_backend, dtype):
    values = np.concatenate([EDGES, np.float32([127.9, 128, -128.9, -129, 255.5, 256, 2**31])])
    check(fast_backend, layers.Cast(dtype), values, rtol=0, atol=0)
    narrow = execute("reference", lambda add, x: add(layers.Cast(dtype), x), [values])[0]
    check(fast_backend, layers.Cast("float32"), narrow, rtol=0, atol=0)


def test_an_output_too_large_for_the_caches(fast_backend):
    """Such a one is stored in another way, but for its unaligned parts."""
    x = normal(np.random.default_rng(0), 1, 48, 90_001)
    for layer in (Activation("Abs"), layers.Transpose((0, 2, 1)), layers.L2Normalization()):
        check(fast_backend, layer, x, threads=2)


def test_every_tail_length(fast_backend):
    rng = np.random.default_rng(0)
    for length in TAILS:
        layer = ElementwiseBinary("SqDiff", Activation("BoundedReLu", 2, 0.1))
        check(fast_backend, layer, normal(rng, length, specials=1), normal(rng, length))


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=9), st.booleans(), seeds)
def test_broadcasting(fast_backend, shapes, is_fixed, seed):
    rng = np.random.default_rng(seed)
    x, y = (normal(rng, *shape, specials=1) for shape in shapes.input_shapes)
    layer = ElementwiseBinary("Sub", Activation("LeakyReLu", 0.1))
    check(fast_backend, layer, x, Fixed(y) if is_fixed else y)


@given(st.lists(st.integers(1, 75), min_size=3, max_size=3), st.permutations(range(3)), seeds)
def test_a_chain_on_transposed_operands_is_one_workload(fast_backend, shape, order, seed):
    def build(add, x, y, z):
        total = add(ElementwiseBinary("Add"), x, add(layers.Transpose(tuple(order)), y))
        gated = add(ElementwiseBinary("Mul"), total, add(Activation("Sigmoid"), total))
        return add(ElementwiseBinary("Maximum"), gated, z)

    rng = np.random.default_rng(seed)
    y = normal(rng, *shape)
    x = normal(rng, *y.transpose(order).shape)
    kinds = check_graph(fast_backend, build, x, y, Fixed(normal(rng, x.shape[-1])), threads=2)
    assert kinds.count("Elementwise") == 1
