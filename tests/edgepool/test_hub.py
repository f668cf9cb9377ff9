"""Models on a hub, which here is a folder served on loopback."""

import functools
import hashlib
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import external_data_helper

from edgepool.hub import external_files
from tests.support.onnx_text import build, floats

ROWS = {"x": floats(3, 4)}
WEIGHTS = {"a": floats(4, 4), "b": floats(4)}
FILES = {"a": "weights/part 1.bin", "b": "model.onnx_data_1"}


class Hub(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if Path(self.translate_path(self.path) + ".withheld").exists():
            return self.send_error(403)
        return super().send_head()

    def end_headers(self):
        if (path := Path(self.translate_path(self.path))).is_file():
            self.send_header("ETag", f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
        super().end_headers()


def save(folder, files=FILES):
    model = build("p = MatMul(x, a) y = Add(p, b)", ROWS, WEIGHTS)
    for tensor in model.graph.initializer:
        (folder / FILES[tensor.name]).parent.mkdir(parents=True, exist_ok=True)
        (folder / FILES[tensor.name]).write_bytes(tensor.raw_data)
        external_data_helper.set_external_data(tensor, files[tensor.name])
        tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def run(tmp_path):
    """Runs a model of the hub in a process of its own, as the client reads its address once."""
    handler = functools.partial(Hub, directory=tmp_path / "hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "EDGEPOOL_CACHE": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        np.save(tmp_path / "rows.npy", ROWS["x"])
        command = [sys.executable, "-m", "edgepool", "run", "hf://us/sums/onnx/model.onnx"]
        command += ["rows.npy", "-o", "out.npz", "--backends", "reference"]
        yield functools.partial(
            subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        server.shutdown()


def test_weights_in_several_files(tmp_path, run):
    model = save(tmp_path / "hub/us/sums/resolve/main/onnx")
    (model.parent / FILES["b"]).rename(tmp_path / "aside")
    assert f"Cannot fetch onnx/{FILES['b']} of us/sums" in run().stderr
    (tmp_path / "aside").rename(model.parent / FILES["b"])
    assert (finished := run()).returncode == 0, finished.stderr
    expected = ROWS["x"] @ WEIGHTS["a"] + WEIGHTS["b"]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, atol=1e-5)


def test_a_config_that_cannot_be_fetched_is_not_taken_for_one_that_is_missing(tmp_path, run):
    model = save(tmp_path / "hub/us/sums/resolve/main/onnx")
    (model.parent / "config.json.withheld").touch()
    asking = "from edgepool.hub import beside; print(beside('hf://us/sums/onnx/model.onnx', %r))"

    def ask(name):
        return subprocess.run([sys.executable, "-c", asking % name], **run.keywords)

    assert ask("modules.json").stdout == "None\n"
    assert "Cannot fetch onnx/config.json" in ask("config.json").stderr


def test_only_files_within_the_models_folder_are_named(tmp_path):
    assert external_files(save(tmp_path)) == sorted(FILES.values())
    assert external_files(save(tmp_path, {"a": "../a.bin", "b": str(tmp_path / "b.bin")})) == []


def test_a_model_without_external_data_is_not_parsed(tmp_path, monkeypatch):
    onnx.save(build("y = Add(x, b)", ROWS, WEIGHTS), tmp_path / "model.onnx")
    monkeypatch.delattr(onnx, "load_model_from_string")
    assert external_files(tmp_path / "model.onnx") == []
