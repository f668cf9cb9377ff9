"""Large weights, which are read apart from the rest of an ONNX file."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from edgepool.ops.errors import ModelError
from edgepool.scheduler.importers import load_model
from edgepool.scheduler.importers.onnx.raw_data import thinned_model


def save(path, values, opset=21):
    """Each of the constants is an output."""
    tensors = [numpy_helper.from_array(x, name) for name, x in values.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in values]
    graph = helper.make_graph([], "constants", [], outputs, tensors, doc_string="d" * 70_000)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


def test_large_and_small_weights_of_each_type_keep_their_values(tmp_path):
    whole = np.random.default_rng(0).integers(-8, 8, (300, 501))
    kinds = np.float32, np.int64, np.int8, bool, ml_dtypes.int4
    values = {f"{kind}{n}": whole[:n].astype(kind) for kind in kinds for n in (300, 2)}
    path = save(tmp_path / "model.onnx", values)
    assert len(thinned_model(path)) < 100_000 < path.stat().st_size / 20
    constants = load_model(path).constants
    for name, x in values.items():
        np.testing.assert_array_equal(constants[name], x.astype(np.int64))


def test_they_outlast_the_conversion_of_an_old_opset(tmp_path):
    weights = np.arange(50_000, dtype=np.float32)
    model = onnx.parser.parse_model(
        """<ir_version: 3, opset_import: ["": 6]>
        old (float[50000] x, float[50000] w) => (float[50000] y) { y = Add(x, w) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "old.onnx")
    np.testing.assert_array_equal(load_model(tmp_path / "old.onnx").constants["w"], weights)


@pytest.mark.parametrize("kept", [30, 100_000, -70_100, -3])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kept):
    path = save(tmp_path / "model.onnx", {"w": np.ones(50_000, np.float32)})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match="cut short"):
        load_model(path)
