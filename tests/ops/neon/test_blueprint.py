"""Ops that differ only in their constants or rows share the work of building, and nothing else."""

import numpy as np
import pytest

from benchmarks.runtimes import onnx_runtime
from edgepool import onnx_backend
from edgepool.ops.errors import RowError
from edgepool.ops.neon.backend import NeonBackend
from tests.support.onnx_text import assert_close, build, check, floats, ints

BLOCKS = {
    "product": ("MatMul({x}, {a})", (6, 8), [(8, 8)]),
    "convolution": ("Conv({x}, {a}, {b})", (1, 8, 5, 5), [(8, 8, 1, 1), (8,)]),
    "depthwise": (
        "Conv<group = 8, pads = [1, 1, 1, 1]>({x}, {a}, {b})",
        (1, 8, 5, 5),
        [(8, 1, 3, 3), (8,)],
    ),
    "normalisation": ("LayerNormalization({x}, {a}, {b})", (6, 8), [(8,), (8,)]),
}


@pytest.fixture
def built(monkeypatch):
    """The ops whose calls are built from scratch."""
    ops, build = [], NeonBackend._blueprint
    monkeypatch.setattr(NeonBackend, "_blueprint", lambda *x: ops.append(x[1]) or build(*x))
    return ops


def chain(block, constants):
    names = ["x", "t1", "t2", "t3", "y"]
    steps = zip(names, names[1:], constants, strict=False)
    return " ".join(f"{y} = {block.format(x=x, a=a, b=b)}" for x, y, (a, b) in steps)


@pytest.mark.parametrize(("block", "shape", "weights"), BLOCKS.values(), ids=BLOCKS)
def test_twins_are_built_once_and_read_their_own_constants(block, shape, weights, built):
    constants = {
        f"{n}{i}": floats(*w) for i in range(4) for n, w in zip("ab", weights, strict=False)
    }
    check(chain(block, [(f"a{i}", f"b{i}") for i in range(4)]), {"x": floats(*shape)}, constants)
    assert len([op for op in built if op.kind != "Copy"]) == 1


@pytest.mark.parametrize("pairs", ["aa bc ca bb", "ab cc ba aa"])
def test_a_constant_that_one_op_takes_twice_is_not_confused(pairs):
    constants = {name: floats(8) for name in "abc"}
    check(chain(BLOCKS["normalisation"][0], pairs.split()), {"x": floats(6, 8)}, constants)


def test_calls_that_hold_a_constants_values_are_not_shared():
    nodes = "p = Mul(x, a) q = Softmax(p) r = Mul(q, b) y = Softmax(r)"
    check(nodes, {"x": floats(6, 8)}, {"a": floats(8), "b": floats(8)})


def test_a_fault_names_the_twin_that_met_it():
    nodes = "[first] p = Gather(a, i) [second] q = Gather(b, j) y = Add(p, q)"
    session = check(nodes, {"i": ints(0), "j": ints(1)}, {"a": floats(4, 8), "b": floats(4, 8)})
    with pytest.raises(RowError, match="second"):
        session.run({"i": ints(0), "j": np.array([4])})


PRODUCTS = {
    "matrix": ("p = MatMul(x, a) q = Add(p, x) r = Relu(q) y = MatMul(r, b)", (40,), (40, 40)),
    "pointwise": ("p = Conv(x, a) q = Sigmoid(p) y = Conv(q, b)", (40, 1, 1), (40, 40, 1, 1)),
    "bytes": (
        "p = QuantizeLinear(x, scale) q = MatMulInteger(p, c) y = Cast<to = 1>(q)",
        (40,),
        (40, 40),
    ),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("nodes", "row", "weights"), PRODUCTS.values(), ids=PRODUCTS)
def test_products_are_built_once_for_any_number_of_rows(nodes, row, weights, threads, built):
    constants = {"a": floats(*weights), "b": floats(*weights), "scale": np.float32(0.02)}
    constants["c"] = (floats(*weights) * 9).astype(np.int8)
    model = build(nodes, {"x": floats(5, *row)}, constants)
    session = onnx_backend.prepare(model, backends="neon", threads=threads).session
    oracle = onnx_runtime(model.SerializeToString(), False)
    for rows in (5, 2, 3000, 97, 769, 24, 6, 1000):
        assert_close(session.run(given := {"x": floats(rows, *row)})["y"], oracle(given)["y"])
    assert len([op for op in built if op.kind not in ("Copy", "Elementwise")]) in (1, 2)
