import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgepool
from edgepool.ops import layers
from tests.support.draws import RANDOM


def session_of(build, shape, backends=("neon",), dtype="float32", threads=None):
    graph = edgepool.Graph()
    graph.output("y", build(graph, graph.input("x", shape, dtype)))
    return edgepool.Session(graph, backends, threads)


def test_rows_stay_apart_though_the_graph_mixes_its_batch(backend):
    def centred(graph, x):
        return graph.elementwise_binary(x, graph.reduce(x, "Mean"), "Sub")

    session, x = session_of(centred, ["n", 5], [backend]), RANDOM.random((7, 5), np.float32)
    np.testing.assert_allclose(session.run({"x": x})["y"], x - x.mean(), atol=1e-6)
    np.testing.assert_allclose(session.map({"x": x})["y"], x - x.mean(1, keepdims=True), atol=1e-6)


def test_a_nan_stays_in_its_row(fast_backend):
    weights = RANDOM.standard_normal((64, 64, 3, 3), np.float32)
    session = session_of(
        lambda g, x: g.convolution(x, weights, padding=1), [1, 64, 7, 7], [fast_backend]
    )
    x = RANDOM.standard_normal((9, 64, 7, 7), np.float32)
    x[4, 0, 6, 6] = np.nan
    assert np.isnan(session.map({"x": x})["y"]).any((1, 2, 3)).tolist() == [
        i == 4 for i in range(9)
    ]


def test_weights_that_come_with_the_row(backend):
    def filtered(graph, x):
        return graph.convolution(x, graph.reshape(x, [4, 1, 2, 2]))

    session, x = (
        session_of(filtered, [1, 1, 4, 4], [backend]),
        RANDOM.random((3, 1, 4, 4), np.float32),
    )
    alone = np.concatenate([session.run({"x": row[np.newaxis]})["y"] for row in x])
    np.testing.assert_array_equal(session.map({"x": x})["y"], alone)


@pytest.mark.parametrize("count", [1, 2, 33, 100, 1001])
def test_any_number_of_rows(count):
    session = session_of(lambda g, x: g.activation(x, "Linear", 2, 1), [1, 4000])
    x = np.arange(count * 4000, dtype=np.float32).reshape(count, -1)
    np.testing.assert_array_equal(session.map({"x": x})["y"], 2 * x + 1)


def test_a_size_that_depends_on_data(backend):
    graph = edgepool.Graph()
    x, count = graph.input("x", [1, 6]), graph.input("count", [1], "int64")
    end = graph.elementwise_binary(count, 1, "Add")
    graph.output("y", graph.activation(graph.add(layers.Slice(), x, [0], end, [1]), "Square"))
    rows = {"x": np.arange(18.0).reshape(3, 6), "count": [1, 0, 1]}
    found = edgepool.Session(graph, [backend]).map(rows)["y"]
    assert [row.ravel().tolist() for row in found] == [[0, 1], [36], [144, 169]]


def test_results_are_the_callers_own():
    """Large ones reuse memory, but only once nothing refers to it."""
    session = session_of(lambda g, x: g.activation(x, "Linear", 1, 1), [1, 2**19])
    views = [session.run({"x": np.full((1, 2**19), n, np.float32)})["y"][0, ::2] for n in range(5)]
    assert [set(view) for view in views] == [{1}, {2}, {3}, {4}, {5}]
    assert all(view.flags.writeable for view in views)


def test_a_session_keeps_no_input_or_result_alive():
    session = session_of(lambda g, x: g.activation(x, "Abs"), ["n", 2**17])
    x = np.ones((1, 2**17), np.float32)
    y = session.run({"x": x})["y"]
    watched = [weakref.ref(x), weakref.ref(y if y.base is None else y.base)]
    del x, y
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_inputs_of_any_strides_and_byte_order():
    session = session_of(lambda g, x: g.activation(x, "Square"), ["n", "m"])
    x = RANDOM.random((600, 300), np.float32)
    for form in (x.T, x[::-2], x.astype(">f4"), np.broadcast_to(x[0], x.shape), x.astype(float)):
        np.testing.assert_array_equal(session.map({"x": form})["y"], np.square(form, dtype="f4"))


def test_an_input_or_a_constant_as_an_output(backend):
    graph = edgepool.Graph()
    graph.output(graph.input("x", ["n", 2]))
    graph.output("twin", "x")
    graph.output("fixed", graph.activation([[-1.0]], "Abs"))
    x = RANDOM.random((3, 2), np.float32)
    found = edgepool.Session(graph, [backend]).map({"x": x})
    assert found["x"].tolist() == found["twin"].tolist() == x.tolist()
    assert found["fixed"].tolist() == [[1]] * 3
    assert not np.shares_memory(found["x"], x)


def test_threads_share_a_session():
    weights = RANDOM.standard_normal((200, 200), np.float32)
    session = session_of(lambda g, x: g.fully_connected(x, weights), ["n", 200], threads=2)
    batches = [RANDOM.standard_normal((n, 200), np.float32) for n in range(1, 400, 7)]
    with ThreadPoolExecutor(4) as callers:
        found = callers.map(lambda x: session.map({"x": x})["y"], batches)
    for x, y in zip(batches, found, strict=True):
        np.testing.assert_allclose(y, x @ weights, atol=1e-3)


def test_only_what_neon_refuses_goes_to_the_reference():
    def mixed(graph, x):
        doubles = graph.softmax(graph.cast(graph.activation(x, "Abs"), "float64"))
        return graph.activation(graph.cast(doubles, "float32"), "Sqrt")

    events = []
    session = session_of(mixed, [1, 4], ["reference", "neon"])
    assert session.run({"x": [[1.0, -1, 1, -1]]}, events.append)["y"].tolist() == [[0.5] * 4]
    assert [event.backend for event in events] == ["neon", "reference", "neon"]
    with pytest.raises(edgepool.Error, match=r"Softmax.*neon.*float64"):
        session_of(mixed, [1, 4], ["neon"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": np.ones((1, 3), "f4")}, r"inputs are \['x'\]"),
        ({"x": np.ones((1, 4), "f4")}, r"shape \[1, 4\].*float32 \[n, 3\]"),
        ({"x": np.ones((1, 3), "u1")}, "must be float32.*not uint8"),
        ({"x": [["a", "b", "c"]]}, "must be float32"),
        ({"x": [[1.0], [1.0, 2.0]]}, "not an array of one shape"),
        (np.ones((1, 3), "f4"), "dict of arrays"),
    ],
)
def test_bad_inputs(inputs, message):
    session = session_of(lambda g, x: g.softmax(x), ["n", 3])
    session.map({"x": np.ones((2, 3), "f4")})
    for call in (session.run, session.map):
        with pytest.raises(edgepool.Error, match=message):
            call(inputs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.activation(x, "relu"), "no function 'relu'.*ReLu"),
        (lambda g, x: g.l2_normalization(x, layout="CHW"), "no layout 'CHW'"),
        (lambda g, x: g.softmax("nothing"), "reads 'nothing'"),
        (lambda g, x: g.input("x", [1]), "used twice"),
        (lambda g, x: g.fully_connected(x, np.ones((5, 2), "f4")), "rows of the 5 inputs"),
        (lambda g, x: g.softmax(x, axis=4), "no axis 4"),
        (lambda g, x: g.cast(x, "flaot"), "such as float32, not .flaot."),
        (lambda g, x: g.reduce(x, "Sum", 1.5), "list of integers, not 1.5"),
    ],
)
def test_bad_graphs(build, message):
    with pytest.raises(edgepool.Error, match=message):
        session_of(build, [1, 3]).run({"x": np.ones((1, 3), "f4")})


def test_a_loaded_model_is_extended(data):
    graph = edgepool.Graph.load(data / "corpus/models/mnist.onnx")
    graph.output("digit", graph.arg_min_max(graph.outputs[0], "Max"))
    with np.load(data / "corpus/data/mnist_1000.npz") as digits:
        images, labels = digits["x"], digits["y"]
    found = edgepool.Session(graph).map({graph.inputs[0]: images[:, np.newaxis] / 255})
    assert list(found) == ["digit"]
    assert (found["digit"] == labels).sum() == 994


def test_bench_times_each_workload(benchmark_model):
    command = [
        sys.executable,
        "-m",
        "edgepool",
        "bench",
        benchmark_model("minilm"),
        "--seconds",
        "0",
    ]
    shapes = ["--shape", "input_ids=1x9"]
    printed = subprocess.run([*command, *shapes], capture_output=True, text=True, check=True).stdout
    assert printed.count(" Attention ") == 6
    assert "input_ids 1x9, attention_mask 1x9" in printed
    assert "rows a second" in printed


def test_a_bad_row_among_those_dealt_to_threads_is_reported():
    table = RANDOM.random((9, 2**14), np.float32)
    session = session_of(lambda g, x: g.gather(table, x), [1], dtype="int64", threads=3)
    rows = np.arange(500) % 9
    for bad in (0, 250, 499):
        with pytest.raises(edgepool.Error, match="outside the 9 entries"):
            session.map({"x": np.where(np.arange(500) == bad, 9, rows)})
    np.testing.assert_array_equal(session.map({"x": rows})["y"], table[rows])


def test_a_first_axis_that_was_one_in_an_earlier_call_keeps_all_its_entries():
    session = session_of(lambda g, x: g.transpose(x, [1, 0, 2]), ["n", "time", 2])
    session.map({"x": np.ones((3, 1, 2), "f4")})
    x = RANDOM.random((3, 5, 2), np.float32)
    np.testing.assert_array_equal(session.map({"x": x})["y"], x[:, :, np.newaxis])


def test_parameters_may_be_numpy_integers_and_lists():
    def pooled(graph, x):
        x = graph.pooling2d(x, "Max", np.int64(2), np.array([2, 2]), np.zeros(4, int))
        x = graph.elementwise_binary(x, x, "Add", ["BoundedReLu", 12, 0])
        return graph.reduce(x, "Sum", np.int64(3))

    x = np.arange(8.0).reshape(1, 1, 2, 4)
    assert session_of(pooled, [-1, 1, 2, 4]).run({"x": x})["y"].tolist() == [[[22]]]


def test_what_is_no_model_is_refused():
    with pytest.raises(edgepool.Error, match="or a Graph, not bytes"):
        edgepool.Session(b"model")


@pytest.mark.parametrize("backend", ["reference", "neon"])
def test_repeated_small_runs_keep_their_results_and_their_checks(backend):
    graph, table = edgepool.Graph(), np.arange(12, dtype=np.float32).reshape(4, 3)
    graph.output("rows", graph.gather(table, graph.input("i", ["n"], "int32")))
    graph.output("i")
    session = edgepool.Session(graph, backend)
    picks = [np.array(p, np.int32) for p in ([0, 1], [3, 2], [1] * 9999, [2, 2])]
    picks += [np.array([3, 0, 1, 0], np.int32)[::2], np.array([1, 3])]
    for given, result in [(given, session.run({"i": given})) for given in picks]:
        np.testing.assert_array_equal(result["rows"], table[given])
        np.testing.assert_array_equal(result["i"], given)
    for wrong in (np.array([0, 4], np.int32), np.array([0, 2**32])):
        with pytest.raises(edgepool.Error):
            session.run({"i": wrong})
    np.testing.assert_array_equal(session.run({"i": picks[1]})["rows"], table[picks[1]])
