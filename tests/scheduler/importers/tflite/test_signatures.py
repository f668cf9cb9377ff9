"""A TFLite model's inputs and outputs go by their signature's names, and by their own."""

import subprocess
import sys

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgepool
from edgepool.ops.errors import InputError
from tests.support.tflite_file import Op, given, result, write

COST, PRICE = np.array([[1], [2]], np.float32), np.array([[5], [9]], np.float32)


@pytest.fixture
def model(tmp_path):
    """Its tensors are t0 to t3."""
    cost, price, margin, total = given(COST[:1]), given(PRICE[:1]), result(), result()
    operators = [Op("SUB", [price, cost], [margin]), Op("ADD", [price, cost], [total])]
    path = write(tmp_path / "model.tflite", (operators, [cost, price], [margin, total]))
    parsed = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    maps = [schema.TensorMapT(x, i) for i, x in enumerate(("cost", "price", "margin", "total"))]
    parsed.signatureDefs = [schema.SignatureDefT(maps[:2], maps[2:], "serving_default", 0)]
    builder = flatbuffers.Builder()
    builder.Finish(parsed.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_a_session_takes_either_name_but_not_both(model):
    session = edgepool.Session(model, "reference")
    assert [port.alias for port in session.outputs] == ["margin", "total"]
    for inputs in ({"price": PRICE, "cost": COST}, {"t0": COST, "t1": PRICE}):
        assert session.map(inputs)["t2"].tolist() == [[4], [7]]
    with pytest.raises(InputError):
        session.map({"cost": COST, "t0": PRICE, "t1": PRICE})


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        (["--outputs", "margin"], "margin", [[4], [7]]),
        (["--outputs", "total", "--constant", "cost=3"], "total", [[8], [12]]),
        ([], "t2", [[4], [7]]),
    ],
)
def test_a_job_takes_the_signatures_names(model, tmp_path, options, key, expected):
    rows, out = tmp_path / "rows.npz", tmp_path / "out.npz"
    np.savez(rows, price=PRICE, **({} if "--constant" in options else {"cost": COST}))
    command = [sys.executable, "-m", "edgepool", "run", model, rows, "-o", out, *options]
    subprocess.run([*command, "--backends", "reference"], check=True)
    assert np.load(out)[key].tolist() == expected
