"""A file that cannot run is refused while loading, with the cause."""

import gzip
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import edgepool
from edgepool.ops import layers
from edgepool.ops.errors import ModelError
from edgepool.ops.graph import passes
from tests.scheduler.importers import fuzz
from tests.support.onnx_text import build, floats, ints
from tests.support.tflite_file import Op, T, given, i32, result, write

EXTERNAL = Path(__file__).parent / "cases" / "external_weights"
X = {"x": floats(1, 2, 4, 4)}


def refusal(path):
    with pytest.raises(ModelError) as raised:
        edgepool.Session(path, "reference")
    assert str(path) in str(raised.value)
    return str(raised.value)


def saved(folder, model):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an ONNX or TFLite model"),
        (b"label,score\n1,2\n", "not an ONNX or TFLite model"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"\x14\0\0\0ORTM", ".ort format"),
        (b"\xff\xff\xff\x7fTFL3", "damaged"),
    ],
)
def test_what_is_no_model(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(path)


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "directory" in refusal(tmp_path)


def test_a_file_cut_short_anywhere(tmp_path):
    first = saved(tmp_path, build("y = Conv(x, w)", X, {"w": floats(2, 2, 3, 3)}))
    second = write(tmp_path / "model.tflite", [Op("ADD", [given(floats(9)), T(floats(9))])])
    for path, spare in (
        (first, len(b"".join(o.SerializeToString() for o in onnx.load(first).opset_import)) + 6),
        (second, 0),
    ):
        content = path.read_bytes()
        for length in range(0, len(content) - spare, 5):
            path.write_bytes(content[:length])
            refusal(path)


def test_the_format_is_read_from_the_content(tmp_path):
    path = write(tmp_path / "model.bin", [Op("NEG", [given(floats(2))])])
    assert edgepool.Session(path, "reference").run({"t0": [1.0, 2.0]})["t1"].tolist() == [-1, -2]


def test_all_missing_onnx_operators_are_listed_at_once(tmp_path):
    nodes = """a = Det(x) b = Relu(a) c = vendor.Magic(b) d = Bernoulli(x) e = Cast<to=8>(c)
        y = If(d) <then_branch = p () => (float u) { u = RandomNormal<shape=[1]>() },
                   else_branch = q () => (float v) { v = Identity(x) }>"""
    message = refusal(saved(tmp_path, build(nodes, X)))
    for missing in ("Det", "vendor.Magic", "Bernoulli", "Cast of type string", "RandomNormal"):
        assert missing in message
    assert "Relu" not in message


def test_all_missing_tflite_operators_are_listed_at_once(tmp_path):
    a, b, c = result(), result(), result()
    operators = [
        Op("edgetpu-custom-op", [given(floats(2))], [a], custom=b""),
        Op("RELU", [a], [b]),
        Op("MULTINOMIAL", [b], [c]),
        Op("ADD", [c, c], options=("Add", {"fusedActivationFunction": 5})),
    ]
    message = refusal(write(tmp_path / "model.tflite", operators))
    assert "edgetpu-custom-op, MULTINOMIAL, ADD with the activation SIGN_BIT." in message


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Relu(z)", "Nothing computes 'z'"),
        ("z = Relu(y) y = Neg(z)", "depends on itself"),
        ("y = Crop(x)", "lacks its attribute 'border'"),
        ("z = Relu(x)", "Nothing computes the output 'y'"),
        ("y = Relu(x) y = Neg(x)", "used twice"),
        ("y = Softmax<axis=1.5>(x)", "attribute 'axis'"),
        ("y = MaxPool(x)", "lacks its attribute 'kernel_shape'"),
        ("y = Add(x)", "has 1 inputs"),
        ("y = Conv(x, w)", "do not suit"),
        ("y = Expand(x, huge)", "2,147,483,647 elements"),
        ("y = ConstantOfShape(huge)", "2,147,483,647 elements"),
        ("y = Range(zero, many, one)", "needs a table"),
        ("y = MaxPool<kernel_shape=[1,1], strides=[0,1]>(x)", "must be positive"),
        ("y = Gather(w, many)", "index is outside"),
    ],
)
def test_a_model_that_contradicts_itself(tmp_path, nodes, cause):
    numbers = {"zero": np.int64(0), "one": np.int64(1), "many": np.int64(2**40)}
    model = build(
        nodes, X, {"w": floats(2, 3, 1, 1), "huge": ints(2**20, 2**20, 1, 1, 1, 1), **numbers}
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert cause in refusal(saved(tmp_path, model))


def test_absurd_declared_sizes(tmp_path):
    model = build("y = Add(x, w)", X, {"w": floats(4)})
    model.graph.initializer[0].dims[:] = [2**30]
    assert "damaged" in refusal(saved(tmp_path, model))
    model = build("y = Relu(x)", X)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 2**40
    assert "2,147,483,647 elements" in refusal(saved(tmp_path, model))
    tiled = Op("TILE", [given(floats(2, 2)), i32(2**20, 2**20)])
    assert "2,147,483,647 elements" in refusal(write(tmp_path / "model.tflite", [tiled]))


def test_quantised_operators_with_wrong_inputs(tmp_path):
    x, y = given(np.zeros((1, 2, 2, 1), np.int8), 0.5), [result(np.int8, 0.5)]
    for operator, cause in (
        (Op("ADD", [x], y), "is missing"),
        (Op("RESIZE_BILINEAR", [x, T(np.float32([0.5, 0.5]))], y), "no resizing"),
    ):
        assert cause in refusal(write(tmp_path / "model.tflite", [operator]))


def test_an_opset_from_the_future(tmp_path):
    assert "opset 99" in refusal(saved(tmp_path, build("y = Relu(x)", X, opset=99)))


def test_a_subgraph_that_runs_itself(tmp_path):
    options = "If", {"thenSubgraphIndex": 0, "elseSubgraphIndex": 0}
    condition = given([True])
    refusal(write(tmp_path / "model.tflite", [Op("IF", [condition, condition], options=options)]))


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, whose weights lie just outside that."""
    (folder := tmp_path / "model").mkdir()
    shutil.copy(EXTERNAL / "weights.bin", tmp_path)

    def model_with(location):
        model = onnx.load(EXTERNAL / "model.onnx", load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = location if entry.key == "location" else entry.value
        return saved(folder, model)

    return model_with


def test_external_data_stays_in_the_models_folder(tmp_path, external):
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "weights.bin")
    (tmp_path / "model" / "up").symlink_to(tmp_path)
    for location in ("../weights.bin", str(tmp_path / "weights.bin"), "link.bin", "up/weights.bin"):
        assert "in the model's own folder" in refusal(external(location))


def test_external_data_that_is_missing_or_short(tmp_path, external):
    assert "'weights.bin', which cannot be read" in refusal(external("weights.bin"))
    (tmp_path / "model" / "weights.bin").write_bytes(bytes(12))
    refusal(external("weights.bin"))


def test_external_data_as_a_hubs_cache_links_it(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / name).symlink_to(shutil.copy(EXTERNAL / name, blobs / name[::-1]))
    session = edgepool.Session(tmp_path / "model.onnx", "reference")
    (y,) = session.map({session.inputs[0].name: np.load(EXTERNAL / "input.npy")}).values()
    np.testing.assert_allclose(y, np.load(EXTERNAL / "expected.npy"), 1e-5)


@pytest.mark.parametrize("place", ["graph", "branch"])
def test_a_bug_in_a_pass_is_not_called_damage(tmp_path, monkeypatch, place):
    def faulty(node, upstream):
        if node.layer == layers.ElementwiseUnary("Neg" if place == "graph" else "Exp"):
            raise TypeError("a bug")

    nodes = """z = If(c) <then_branch = p () => (float u) { u = Exp(x) },
        else_branch = q () => (float v) { v = Abs(x) }> y = Neg(z)"""
    monkeypatch.setattr(passes, "RULES", (faulty,))
    with pytest.raises(TypeError, match="a bug"):
        edgepool.Session(saved(tmp_path, build(nodes, X, {"c": True})), "reference")


def test_damaged_files_never_crash():
    with warnings.catch_warnings(action="ignore"):
        outcomes = fuzz.fuzz(seed=0, cases=1500, models=[], backends="reference")
    assert outcomes["crashed"] == 0
    assert min(outcomes["ran"], outcomes["refused"]) > 200
