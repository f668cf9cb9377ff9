"""The CPU's float16 kernels. They need an Arm core that has them, or EDGEPOOL_ISA=avx2-fp16."""

from dataclasses import replace

import numpy as np
import pytest

import edgepool
from edgepool.ops import layers
from edgepool.ops.neon.jit import library
from edgepool.ops.neon.machine import instruction_set
from edgepool.ops.runtime.executor import Executor
from tests.ops.kernels.harness import assert_close, normal, opened

pytestmark = [
    pytest.mark.skipif(not instruction_set().has_float16, reason="this CPU has no float16"),
    pytest.mark.parametrize("cpu", ["neon"]),
]
HUGE_BYTE = 0x7B
"""Two of them are the half 61,280."""


def weights(*shape):
    depth = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
    return normal(np.random.default_rng(shape), *shape) / np.float32(depth**0.5)


def convolved(g, x, inputs, outputs, side=1, stride=1, groups=1, activation=None):
    kernel = weights(outputs, side, side, inputs // groups)
    return g.convolution(
        x, kernel, weights(outputs), stride, side // 2, 1, groups, "NHWC", activation
    )


def executor(backend, write, shape, float16=True, threads=1):
    graph = edgepool.Graph()
    graph.output("y", write(graph, graph.input("x", shape)))
    return Executor(replace(graph.build(), float16=float16), [backend], opened(threads))


def check(backend, write, shape, atol=4e-3):
    """Gives the kinds that ran in float16. Stale memory is huge, and must not count as overflow."""
    x = {"x": normal(np.random.default_rng(0), *shape)}
    program = executor(backend, write, shape).specialised(x).chunked.program(1)
    program.bind()
    next(iter(program.buffers.values())).memory[:] = HUGE_BYTE
    expected = executor("reference", write, shape).run(x)["y"]
    actual = np.empty_like(expected)
    program.run(x, {"y": actual}, None)
    assert_close(actual, expected, rtol=0, atol=atol)
    return [op.kind for op in program.plan.ops if op.inputs[0].dtype == op.output.dtype == "f2"]


def between_products(work, channels):
    def write(g, x):
        return g.matmul(work(g, g.matmul(x, weights(8, channels))), weights(channels, 8))

    return write


@pytest.mark.parametrize(
    ("m", "k", "n"), [*((n % 13 + 1, n + 7, n) for n in range(1, 35)), (50, 1300, 49)]
)
def test_matrix_products_with_every_tail(cpu, m, k, n):
    def write(g, x):
        return g.elementwise_binary(
            g.matmul(x, weights(k, n)), g.matmul(x, -weights(k, n) / 2), "Add"
        )

    assert check(cpu, write, (m, k), 6e-3) == ["MatMul"] * 2


def test_a_product_of_two_variables(cpu):
    assert "MatMul" in check(cpu, lambda g, x: g.matmul(x, g.transpose(x, (0, 2, 1))), (2, 11, 13))


@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "side", "stride", "groups"),
    [
        (9, 3, 5, 3, 2, 1),
        (7, 6, 10, 3, 1, 2),
        (11, 21, 21, 3, 1, 21),
        (11, 44, 44, 3, 2, 44),
        (8, 19, 19, 5, 1, 19),
        (9, 9, 18, 5, 2, 9),
        (6, 9, 9, 9, 1, 9),
    ],
)
@pytest.mark.parametrize("activation", [None, "ReLu", "HardSwish"])
def test_convolutions(cpu, size, inputs, outputs, side, stride, groups, activation):
    def write(g, x):
        return convolved(g, x, inputs, outputs, side, stride, groups, activation)

    assert "Convolution" in check(cpu, write, (2, size, size + 1, inputs))


@pytest.mark.parametrize(("inputs", "side", "stride"), [(45, 3, 1), (3, 7, 2)])
def test_winograd(cpu, inputs, side, stride):
    def write(g, x):
        y = convolved(g, x, inputs, 45, side, stride, activation="Swish")
        return g.elementwise_binary(convolved(g, y, 45, 45, 3), y, "Add", "ReLu")

    assert check(cpu, write, (1, 22 * stride, 19 * stride, inputs), 1e-2).count("Convolution") == 2
    assert "winograd.out_of" in {name for name, variant in library._loaded if "float16" in variant}


@pytest.mark.parametrize(("channels", "stride"), [(12, 1), (17, 2)])
def test_an_inverted_residual_block(cpu, channels, stride):
    def write(g, x):
        y = convolved(g, x, channels, 5 * channels, activation="ReLu")
        y = convolved(g, y, 5 * channels, 5 * channels, 3, stride, 5 * channels, "Swish")
        y = convolved(g, y, 5 * channels, channels)
        return g.elementwise_binary(y, x, "Add") if stride == 1 else y

    assert check(cpu, write, (1, 15, 13, channels)) == ["Bottleneck"]


def test_attention_with_a_huge_mask(cpu):
    def write(g, x):
        q, k, v = (g.matmul(x, weights(12, 12) * scale) for scale in (0.5, -1, 1))
        hidden = g.reduce(x, "Max", [0, 2])
        hidden = g.activation(
            g.elementwise_binary(hidden, np.float32(2), "Sub"), "HardSigmoid", 9, 0
        )
        mask = g.elementwise_binary(hidden, np.finfo(np.float32).min, "Mul")
        scores = g.elementwise_binary(g.matmul(q, g.transpose(k, (0, 2, 1))), mask, "Add")
        return g.matmul(g.softmax(scores), v)

    assert "Attention" in check(cpu, write, (2, 29, 12))


def test_attention_that_gives_a_fully_masked_row_zeros(cpu):
    def write(g, x):
        q, k, v = (g.matmul(x, weights(12, 12) * scale) for scale in (0.5, -1, 1))
        mask = np.where(np.tri(29, k=-2), 0, -np.inf).astype(np.float32)
        scores = g.elementwise_binary(g.matmul(q, g.transpose(k, (0, 2, 1))), mask, "Add")
        shares = g.softmax(scores)
        is_nan = g.add(layers.ElementwiseUnary("Not"), g.elementwise_binary(*[shares] * 2, "Equal"))
        return g.matmul(g.add(layers.Where(), is_nan, np.float32(0), shares), v)

    assert "Attention" in check(cpu, write, (2, 29, 12))


WORK = {
    "layer norm": lambda g, x: g.layer_normalization(g.activation(x, "Linear", 900, 100)),
    "softmax": lambda g, x: g.softmax(x, 2),
    "unit length": lambda g, x: g.l2_normalization(g.activation(x, "Linear", 900), layout="NHWC"),
    "mean": lambda g, x: g.reduce(g.activation(x, "Linear", 900, 4000), "Mean", [1, 2]),
    "maximum": lambda g, x: g.reduce(x, "Max", [1]),
    "max pool": lambda g, x: g.pooling2d(x, "Max", 3, 2, 1, layout="NHWC"),
    "average pool": lambda g, x: g.pooling2d(x, "Average", 2, 2, layout="NHWC"),
    "large pool": lambda g, x: g.pooling2d(
        g.activation(x, "Linear", 900, 4000), "Average", (7, 9), layout="NHWC"
    ),
    "uneven pool": lambda g, x: g.pooling2d(x, "Average", 3, 1, 1, layout="NHWC"),
    "resize": lambda g, x: g.add(layers.Resize("linear"), x, None, np.float32([1, 2, 2, 1])),
    "pad": lambda g, x: g.add(layers.Pad(), x, np.array([0, 1, 1, 0, 0, 1, 2, 0])),
    "gate": lambda g, x: g.elementwise_binary(x, g.reduce(x, "Mean", [1, 2], True), "Mul"),
}


@pytest.mark.parametrize("name", WORK)
def test_the_work_between_products(cpu, name):
    kinds = check(cpu, between_products(WORK[name], 19), (1, 7, 9, 8))
    assert set(kinds) > {"MatMul"}


@pytest.mark.parametrize("scale", [2, 900])
@pytest.mark.parametrize("name", ["Sigmoid", "Swish", "HardSwish", "Gelu", "SoftReLu", "Abs"])
def test_activations_do_not_overflow_on_the_way(cpu, name, scale):
    def write(g, x):
        return g.activation(g.matmul(x, np.eye(37, dtype=np.float32) * scale), name)

    assert check(cpu, write, (9, 37), 2e-3) == ["MatMul"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("hiding", ["ReLu", "Sigmoid"])
@pytest.mark.parametrize("size", [4e4, 1e6], ids=["in a sum", "in the input"])
def test_only_a_row_that_overflows_is_computed_in_float32(cpu, threads, hiding, size):
    """The sum of a bad row is 3, but on the way it is minus infinity in float16."""
    first = np.float32([[-1] * 8, [-1] * 8, [1] * 8, [1] * 8, [3] * 8, *weights(3, 8)])

    def write(g, x):
        return g.matmul(g.activation(g.matmul(x, first), hiding), weights(8, 8))

    rows, bad = normal(np.random.default_rng(0), 40, 1, 8), [3, 38]
    narrow, wide = (executor(cpu, write, (1, 8), flag, threads) for flag in (True, False))
    clean = narrow.map({"x": rows}, len(rows))["y"]
    rows[bad] = [*[size] * 4, 1, 0, 0, 0]
    actual, expected = (one.map({"x": rows}, len(rows))["y"] for one in (narrow, wide))
    np.testing.assert_array_equal(actual[bad], expected[bad])
    np.testing.assert_array_equal(narrow.run({"x": rows[3]})["y"], expected[3])
    np.testing.assert_array_equal(np.delete(actual, bad, 0), np.delete(clean, bad, 0))
    assert np.abs(expected[bad]).max() > 0.5
    assert not np.array_equal(actual[:3], expected[:3])


def test_a_session_that_has_seen_small_rows_still_notices_an_overflow(cpu):
    graph = edgepool.Graph()
    graph.output("y", graph.matmul(graph.input("x", (1, 8)), np.ones((8, 8), np.float32)))
    session = edgepool.Session(replace(graph.build(), float16=True), cpu, 1)
    for value, total in ((1, 8), (2049, 8 * 2048), (10001, 80008), (2049, 8 * 2048)):
        assert (session.run({"x": np.full((1, 8), value, np.float32)})["y"] == total).all()


def test_a_row_is_the_same_alone_and_in_a_batch(cpu):
    def write(g, x):
        return convolved(g, convolved(g, x, 64, 64, 3), 64, 64, 3, 2)

    rows = normal(np.random.default_rng(0), 9, 1, 5, 5, 64)
    rows[4] = np.nan
    narrow = executor(cpu, write, rows.shape[1:], threads=2)
    together = narrow.map({"x": rows}, len(rows))["y"]
    for index in (0, 3, 5, 8):
        np.testing.assert_array_equal(narrow.run({"x": rows[index]})["y"], together[index])
