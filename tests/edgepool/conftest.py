"""Small models, and `edgepool run` as a function."""

import json
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from edgepool.cli import main


class Outcome(NamedTuple):
    code: int
    summary: dict
    message: str


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).parent / "cases"


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command's own entry point in this process, on `reference` unless told otherwise."""

    def run(*arguments, expect=0, backends="reference"):
        chosen = ["--backends", backends] if backends else []
        argv = ["edgepool", "run", *map(str, arguments), *chosen, "--json"]
        monkeypatch.setattr(sys, "argv", argv)
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit:
            main()
        signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        assert exit.value.code == expect, err
        return Outcome(exit.value.code, json.loads(out or "{}"), err)

    return run


@pytest.fixture
def refusal(run):
    """The message of a job that is refused, and leaves no file behind."""

    def refusal(*arguments, **keywords):
        before = set(Path().iterdir())
        message = run(*arguments, "-o", "refused.jsonl", expect=2, **keywords).message
        assert set(Path().iterdir()) == before
        assert len(message) < 600
        return message

    return refusal


@pytest.fixture
def lines():
    return lambda path: [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def model():
    """Writes an ONNX file. A node is (operator, inputs, output or outputs, attributes if any)."""

    def model(inputs, nodes, outputs=("y",), constants=None, name="model.onnx"):
        graph = helper.make_graph(
            [
                helper.make_node(op, x, [y] if isinstance(y, str) else y, **dict(*rest))
                for op, x, y, *rest in nodes
            ],
            "test",
            [
                helper.make_tensor_value_info(
                    key, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims
                )
                for key, (dtype, dims) in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(key) for key in outputs],
            [numpy_helper.from_array(np.asarray(x), key) for key, x in (constants or {}).items()],
        )
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), name)
        return name

    return model


@pytest.fixture
def identity(model):
    """A model that gives its input back, with some shape for a row."""

    def identity(*row, dtype="float32"):
        return model({"x": (dtype, ["n", *row])}, [("Identity", ["x"], "y")])

    return identity


@pytest.fixture
def seen(run, identity):
    """What a 32 x 32 model gets of each photo, by id."""

    def seen(*arguments, expect=0, how=("--preprocess", "raw"), row=(32, 32, 3), dtype="float32"):
        path = identity(*row, dtype=dtype)
        run(path, *arguments, *how, "-o", "seen.npz", "--overwrite", expect=expect)
        with np.load("seen.npz") as out:
            return dict(zip(out["_ids"].tolist(), out["y"], strict=True))

    return seen
