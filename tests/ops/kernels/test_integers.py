"""Products, sums and tables of bytes. Each must give exactly the reference's bytes."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from edgepool.ops.compiler import primitives as p
from edgepool.ops.compiler.tensor import limits
from edgepool.ops.layers import (
    Activation,
    Cast,
    Convolution,
    ElementwiseBinary,
    Identity,
    Layer,
    Transpose,
)
from edgepool.ops.layers.quantised.layer import Quantised
from edgepool.ops.layers.quantised.quantisation import Quantisation
from edgepool.ops.layers.quantised.scaled import QuantizeRows, ScaledMatMul
from edgepool.ops.neon.jit import library
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.neon.workloads import integer_packing
from edgepool.ops.neon.workloads.winograd_tiles import pays_on_bytes
from tests.ops.kernels.harness import TAILS, Fixed, check, check_graph, normal, seeds
from tests.ops.kernels.test_primitives import Bare
from tests.ops.kernels.test_products import fits, paddings, pairs, threads

BYTES = st.sampled_from([("int8", "int8"), ("uint8", "uint8"), ("uint8", "int32")])
WEIGHTS = {
    "all": (-128, 0),
    "symmetric": (-127, 0),
    "nine bits": (-128, -27),
    "seven bits": (-64, 0),
    "bell": (0, 0),
    "offset bell": (0, 40),
}
"""Weights that choose different instructions, as their lowest value and their zero point."""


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


def any_weights(rng, spread, *shape):
    """A bell has a few large weights among small ones, as a trained model has."""
    lowest, zero = WEIGHTS[spread]
    if lowest:
        return any_bytes(rng, "int8", *shape).clip(lowest, min(-lowest, 127))
    values = rng.normal(zero, 16, shape) * np.where(rng.random(shape) < 0.005, 20, 1)
    return values.clip(-128, 127).astype(np.int8)


def check_integers(backend, rng, types, x_shape, w_shape, groups, window, sides, spread, threads=1):
    (element, result), outputs = types, w_shape[0]
    low, high = np.iinfo(element).min, np.iinfo(element).max
    zeros = int(rng.integers(low, high)), WEIGHTS[spread][1], int(rng.integers(low + 9, high - 9))
    primitive = p.IntegerConvolution(window, groups, *zeros, low + 3, high - 2)
    # Scales that are powers of two make ties, which must go to the even side.
    scale = 2.0 ** -rng.integers(7, 11, outputs) * rng.choice([1, 0.77], outputs)
    constants = (
        any_weights(rng, spread, *w_shape),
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
    st.sampled_from(list(WEIGHTS)),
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
    spread,
    threads,
    seed,
):
    assume(fits(sides, kernel, dilations, padding))
    (groups, inputs, outputs), rng = channels, np.random.default_rng(seed)
    shapes = (2, *sides, groups * inputs), (groups * outputs, *kernel, inputs)
    window = slide(sides, kernel, strides, dilations, padding)
    check_integers(fast_backend, rng, types, *shapes, groups, *window, spread, threads)


@given(
    pairs(1, 11),
    st.sampled_from([1, 2]),
    pairs(1, 2),
    paddings,
    st.integers(2, 70),
    BYTES,
    st.sampled_from(list(WEIGHTS)),
    seeds,
)
def test_integer_depthwise(
    fast_backend, sides, stride, dilations, padding, channels, types, spread, seed
):
    assume(fits(sides, (3, 3), dilations, padding))
    shapes, rng = ((2, *sides, channels), (channels, 3, 3, 1)), np.random.default_rng(seed)
    window = slide(sides, (3, 3), (stride, stride), dilations, padding)
    check_integers(fast_backend, rng, types, *shapes, channels, *window, spread)


def used_winograd():
    """Whether bytes got Winograd's method since the last call, or this CPU never gives them it."""
    used = [key for key in library._loaded if key[0] == "winograd.into" and "int" in key[1][-1]]
    for key in used:
        del library._loaded[key]
    return bool(used) or not pays_on_bytes(instruction_set())


@pytest.mark.parametrize(
    ("types", "spread", "threads", "padding"),
    [
        (("int8", "int8"), "all", 1, (1, 1)),
        (("uint8", "uint8"), "nine bits", 3, (0, 2)),
        (("uint8", "int32"), "offset bell", 1, (2, 0)),
    ],
)
def test_wide_integer_convolution_on_neon(types, spread, threads, padding):
    """Its channels and sides fill no whole vectors or tiles."""
    rng, shapes = np.random.default_rng(0), ((2, 15, 19, 53), (61, 3, 3, 53))
    window = slide((15, 19), (3, 3), (1, 1), (1, 1), [padding] * 2)
    used_winograd()
    check_integers("neon", rng, types, *shapes, 1, *window, spread, threads)
    assert used_winograd()


@pytest.mark.parametrize("channels", [114, 116])
def test_sums_on_either_side_of_what_winograd_holds_are_exact_on_neon(channels):
    weights = np.repeat(np.int8([127, -127]), 24 * 9 * channels).reshape(48, 3, 3, channels)
    x = np.full((1, 18, 18, channels), 255, np.uint8)
    x[:, 9:] *= np.random.default_rng(0).integers(0, 2, (9, 18, 1), np.uint8)
    layer = Bare(p.IntegerConvolution(p.Window((3, 3)), 1, 0, 0), (1, 16, 16, 48), "int32")
    used_winograd()
    check("neon", layer, x, *map(Fixed, (weights, np.zeros(48, np.int32), np.ones(48, np.float32))))
    assert used_winograd() or channels == 116


def test_every_tail_of_an_integer_product(fast_backend):
    rng = np.random.default_rng(0)
    for n in TAILS:
        rows, depth = n % 19 + 1, 68 - n
        shapes = (1, 1, rows, depth), (n, 1, 1, depth)
        check_integers(
            fast_backend,
            rng,
            ("int8", "int8"),
            *shapes,
            1,
            p.Window((1, 1)),
            (1, rows),
            [*WEIGHTS][n % len(WEIGHTS)],
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("entries", ["uint8", "float32"])
def test_a_table_of_256(fast_backend, dtype, entries):
    rng = np.random.default_rng(0)
    table = Fixed(rng.permutation(256).reshape(1, 1, 256, 1), entries)
    for n in (*TAILS, 1000):
        check(fast_backend, Bare(p.Gather(), (1, 1, n, 1)), table, any_bytes(rng, dtype, 1, n))


@pytest.mark.parametrize("spread", WEIGHTS)
@pytest.mark.parametrize(
    ("side", "stride", "groups", "inputs"),
    [
        (1, 1, 1, 44),
        (3, 2, 2, 13),
        (3, 1, 38, 1),
        (3, 2, 38, 1),
        (5, 1, 38, 1),
        (5, 2, 38, 1),
        (6, 3, 38, 1),
    ],
)
def test_each_instruction(fast_backend, spread, side, stride, groups, inputs):
    shapes = (1, 7, 9, groups * inputs), (38, side, side, inputs)
    window = slide((7, 9), (side, side), (stride, stride), (1, 1), [(side // 2,) * 2] * 2)
    check_integers(
        fast_backend, np.random.default_rng(0), ("int8", "int8"), *shapes, groups, *window, spread
    )


@pytest.mark.parametrize("types", [("int8", "int8"), ("uint8", "int32")])
def test_the_product_for_a_cortex_a55(fast_backend, monkeypatch, types):
    """Any core with its instructions can run it."""
    monkeypatch.setattr(integer_packing, "are_cortex_a55", lambda: True)
    window = slide((5, 5), (3, 3), (1, 1), (1, 1), [(1, 1)] * 2)
    for outputs in (3, 23, 28):
        shapes = (1, 5, 5, 7), (outputs, 3, 3, 7)
        check_integers(fast_backend, np.random.default_rng(0), types, *shapes, 1, *window, "all")


@pytest.mark.parametrize("weight", [-128, -127, -65, -64, -32, 31, 32, 64, 65, 127])
@pytest.mark.parametrize("element", ["int8", "uint8"])
def test_the_largest_sums_of_neighbours_are_exact(fast_backend, weight, element):
    """One run of equal weights meets the extreme inputs, where int16 would saturate or wrap."""
    weights = np.zeros((3, 1, 1, 256), np.int8)
    weights[1, ..., 8:16] = weight
    x = np.repeat(np.array([np.iinfo(element).min, np.iinfo(element).max], element), 256)
    layer = Bare(p.IntegerConvolution(p.Window((1, 1)), 1, 0, 0), (1, 1, 2, 3), "int32")
    constants = weights, np.zeros(3, np.int32), np.ones(3, np.float32)
    check(fast_backend, layer, x.reshape(1, 1, 2, 256), *map(Fixed, constants))


@pytest.mark.parametrize("element", ["int8", "uint8"])
def test_sums_far_beyond_a_byte_saturate(fast_backend, element):
    sums = np.int32([sign * 3**power for power in range(20) for sign in (1, -1)])
    low, high = np.iinfo(element).min, np.iinfo(element).max
    layer = Bare(
        p.IntegerConvolution(p.Window((1, 1)), 1, 0, 0, 5, low, high), (1, 1, 1, 40), element
    )
    for scale in (0.011, 1, 1e20):
        constants = np.ones((40, 1, 1, 1), np.int8), sums, np.full(40, scale, np.float32)
        check(fast_backend, layer, np.zeros((1, 1, 1, 1), element), *map(Fixed, constants))


def grid(dtype, scale, zero):
    return Quantisation(dtype, (scale,), (zero + 128 * (dtype == "uint8"),))


def convolved(add, rng, x, grids, shape, stride=1, groups=1):
    """A quantised convolution whose results fill the range of a byte."""
    layer = Convolution((stride,) * 2, (1, 1), "SameUpper", groups, "NHWC")
    scale = 0.02 / np.sqrt(np.prod(shape[1:])) * grids[1].scale / grids[0].scale
    inputs = grids[0], grid("int8", float(scale), 0)
    return add(Quantised(layer, inputs, grids[1], low=-5), x, any_weights(rng, "bell", *shape))


@given(
    pairs(1, 16),
    st.sampled_from([1, 2]),
    st.integers(1, 20),
    st.integers(2, 70),
    st.booleans(),
    st.sampled_from([None, "HardSwish"]),
    st.sampled_from(["int8", "uint8"]),
    threads,
    seeds,
)
def test_inverted_residual(
    fast_backend, sides, stride, narrow, wide, expands, curve, dtype, threads, seed
):
    narrow, outer, inner = narrow if expands else wide, grid(dtype, 0.1, 3), grid(dtype, 0.07, -20)

    def build(add, x):
        rng, y, own = np.random.default_rng(seed), x, outer
        for shape, options in (((wide, 1, 1, narrow), ()), ((wide, 3, 3, 1), (stride, wide)))[
            not expands :
        ]:
            y, own = convolved(add, rng, y, (own, inner), shape, *options), inner
            y = add(Quantised(Activation(curve), (inner,), inner), y) if curve else y
        y = convolved(add, rng, y, (inner, inner), (narrow, 1, 1, wide))
        sum_ = Quantised(ElementwiseBinary("Sub"), (outer, inner), outer, low=-9)
        return add(sum_, x, y) if stride == 1 else y

    x = any_bytes(np.random.default_rng(seed + 1), dtype, 2, *sides, narrow)
    kinds = check_graph(fast_backend, build, x, threads=threads)
    assert fast_backend != "neon" or kinds == ["Bottleneck"]


@pytest.mark.parametrize("channels", [5, 70])
def test_tables_and_a_residual_join_the_convolution_before_them(fast_backend, channels):
    signed, unsigned = grid("int8", 0.1, 3), grid("uint8", 0.07, -20)

    def build(add, x):
        y = convolved(
            add, np.random.default_rng(0), x, (signed, signed), (channels, 3, 3, channels)
        )
        y = add(Quantised(Identity(), (signed,), unsigned), y)
        y = add(Quantised(Activation("Elu", 1), (unsigned,), unsigned), y)
        y = add(Quantised(ElementwiseBinary("Add"), (unsigned, signed), signed), y, x)
        return add(Quantised(Activation("Abs"), (signed,), unsigned), y)

    x = any_bytes(np.random.default_rng(1), "int8", 1, 11, 15, channels)
    kinds = check_graph(fast_backend, build, x, threads=2)
    assert fast_backend != "neon" or kinds == ["FusedIntegerConvolution"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_sum_of_strided_and_broadcast_bytes(fast_backend, dtype):
    rng, first, second = np.random.default_rng(0), grid(dtype, 0.1, 3), grid(dtype, 0.07, -20)
    layer = Quantised(ElementwiseBinary("Add"), (first, second), first, low=0)
    for n in (1, 17, 67, 300):
        x = any_bytes(rng, dtype, 33, n)
        check(fast_backend, layer, x, Fixed(any_bytes(rng, dtype, n)))
        y = any_bytes(rng, dtype, n, 33)
        check_graph(fast_backend, lambda add, x, y: add(layer, x, add(Transpose((1, 0)), y)), x, y)


class _Rows(Layer):
    def __init__(self, product):
        self.product = product

    def lower(self, lowering, x, weights, *vectors):
        stored, step, low = QuantizeRows().lower(lowering, x)
        return self.product.lower(lowering, stored, weights, step, low, *vectors)


def _was_used(program):
    """Whether a kernel for a whole program was asked for, which shows that it is still matched."""
    return any(name == "elementwise.by_rows" and program in own[0] for name, own in library._loaded)


@pytest.mark.parametrize("columns", [7, 70])
@pytest.mark.parametrize("activation", [None, "Gelu", "Elu"])
def test_a_product_with_a_scale_for_each_row(fast_backend, columns, activation):
    rng = np.random.default_rng(0)
    weights, vectors = any_weights(rng, "bell", columns, 45), normal(rng, 3, columns)
    layer = ScaledMatMul(activation and Activation(activation, 1))

    def build(add, x):
        return add(_Rows(layer), x, weights, *vectors)

    check_graph(fast_backend, build, normal(rng, 3, 40, 45), threads=2)
    assert fast_backend != "neon" or columns < 32 or _was_used("RoundedProduct(Sub(")
    assert fast_backend != "neon" or columns < 32 or _was_used("Add(Add(Mul(Mul(Cast(")


@pytest.mark.parametrize("columns", [7, 70, 1100])
def test_sums_less_a_zero_point_with_a_scale_for_each_image(fast_backend, columns):
    rng, shapes = np.random.default_rng(0), [(3, 40, columns), (3, 1, columns)]
    sums, shares = (rng.integers(-(2**26), 2**26, shape, np.int32) for shape in shapes)

    def build(add, sums, shares, scale, bias):
        y = add(Cast("float32"), add(ElementwiseBinary("Sub"), sums, shares))
        return add(ElementwiseBinary("Add"), bias, add(ElementwiseBinary("Mul"), y, scale))

    for scale in (normal(rng, 3, 1, columns), normal(rng, 3, 1, 1)):
        check_graph(fast_backend, build, sums, shares, scale, 1e7 * normal(rng, columns), threads=2)


@pytest.mark.parametrize("weight", [1, 127])
@pytest.mark.parametrize("groups", [1, 20])
@pytest.mark.parametrize("zero", [0, 7, 128])
@pytest.mark.parametrize("element", ["int8", "uint8"])
def test_requantising_to_a_whole_byte(fast_backend, element, zero, groups, weight):
    """An even zero point and small sums take a shorter way. The scales make ties, and overflow."""
    rng, (low, high) = np.random.default_rng(0), limits(np.dtype(element))
    primitive = p.IntegerConvolution(p.Window((3, 3)), groups, 1, 0, low + zero, low, high)
    weights = rng.integers(-weight, weight + 1, (20, 3, 3, 20 // groups), np.int8)
    x, layer = any_bytes(rng, element, 1, 5, 6, 20), Bare(primitive, (1, 3, 4, 20), element)
    for bias, scale in (
        (3, 0.5),
        (3, 2**-9),
        (2**23, 2**-16),
        (-(2**16), 1),
        (2**30, 2**-25),
        (-(2**30), 0.1),
    ):
        constants = weights, np.full(20, bias, np.int32), np.full(20, scale, np.float32)
        check(fast_backend, layer, x, *map(Fixed, constants))
