"""Which ops of a plan compute in float16, and that the graph's flag is never lost."""

from dataclasses import replace

import numpy as np
import pytest

import edgepool
from edgepool.ops import layers, wire
from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.narrowing import narrowed
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.graph.specialise import specialise
from edgepool.ops.graph.stored import graph_identity, store_graph
from edgepool.ops.runtime.executor import Executor
from edgepool.ops.runtime.registry import Backends

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 16), np.float32)
W = RNG.standard_normal((16, 16), np.float32) / 4


def built(write):
    graph = edgepool.Graph()
    graph.output("y", write(graph, graph.input("x", X.shape)))
    return graph.build()


def planned(write, kept=()):
    plan = specialise(built(write), {"x": TensorInfo.of(X)}).plan
    return plan, narrowed(plan, lambda op: True, kept)


def narrow_kinds(plan):
    """The kinds of the ops that read and write float16."""
    return [
        op.kind
        for op in plan.ops
        if op.output.dtype == np.float16 and op.inputs[0].dtype == np.float16
    ]


def result(plan):
    values = {plan.inputs["x"].storage: X.reshape(-1)}
    for op in plan.ops:
        inputs = [x.array if x.is_constant else x.over(values[x.storage]) for x in op.inputs]
        values[op.output.storage] = evaluate(op, inputs).reshape(-1)
    return plan.outputs["y"].over(values[plan.outputs["y"].storage])


def network(g, x):
    x = g.add(layers.MatMul(), g.activation(x, "Sigmoid"), W, name="first")
    return g.softmax(g.matmul(g.softmax(x), W))


def test_the_work_between_products_is_narrowed_and_the_ports_keep_their_types():
    plan, narrow = planned(network)
    assert narrow_kinds(narrow) == ["MatMul", "Softmax", "MatMul"]
    assert narrow.inputs["x"].dtype == narrow.outputs["y"].dtype == np.float32
    np.testing.assert_allclose(result(narrow), result(plan), rtol=3e-3)
    assert not np.array_equal(result(narrow), result(plan))


def test_a_kept_node_stays_in_float32():
    plan, narrow = planned(network, ["first"])
    assert narrow_kinds(narrow) == ["MatMul"]
    np.testing.assert_allclose(result(narrow), result(plan), rtol=3e-3)


def test_a_small_last_product_stays_in_float32():
    def classifier(g, x):
        wide = g.activation(g.matmul(x, np.tile(W, 16)), "ReLu")
        return g.matmul(g.reduce(g.matmul(wide, np.tile(W, (16, 1))), "Mean", [0], True), W)

    assert narrow_kinds(planned(classifier)[1]) == ["MatMul"] * 2


def spectrum(g, x):
    bands = g.matmul(g.activation(g.matmul(x, W), "Abs"), W)
    return g.elementwise_unary(g.elementwise_binary(bands, np.float32(0.01), "Add"), "Log")


def masked(g, x):
    mask = g.elementwise_binary(g.activation(x, "ReLu"), np.float32(-1e9), "Mul")
    return g.elementwise_binary(g.matmul(x, W), mask, "Add")


def picked(g, x):
    places = g.cast(g.activation(g.matmul(x, W), "Abs"), np.int64)
    return g.gather(np.arange(99, dtype=np.float32), places)


@pytest.mark.parametrize(
    "write",
    [
        lambda g, x: g.matmul(x, W * 1e6),
        lambda g, x: g.matmul(x, W * 1e-6),
        lambda g, x: g.matmul(g.reshape(x, np.array([16, 4])), W[:4]),
        spectrum,
        masked,
        picked,
    ],
    ids=["huge", "tiny", "geometry", "spectrum", "mask", "indices"],
)
def test_what_float16_would_spoil_is_left_alone(write):
    plan, narrow = planned(write)
    assert narrow is plan


def test_the_flag_survives_sections_the_wire_and_the_cache():
    plain = built(network)
    graph = replace(plain, float16=True, float32_nodes=("first",))
    for copy in (graph.pruned(), wire.unpack(wire.pack(graph)), store_graph(b"float16", graph)):
        assert (copy.float16, copy.float32_nodes) == (True, ("first",))
    assert graph_identity(graph) != graph_identity(plain)
    assert b"float16" not in wire.pack(plain)


def test_a_backend_without_float16_runs_the_graph_in_float32():
    plain = built(network)
    both = [
        Executor(graph, ["reference"], Backends()).run({"x": X})["y"]
        for graph in (plain, replace(plain, float16=True))
    ]
    np.testing.assert_array_equal(*both)
