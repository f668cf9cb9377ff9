"""Seeded inputs for the whole-job benchmarks, made once and kept in the cache."""

import os
import pydoc_data.topics
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from platformdirs import user_cache_path

from benchmarks.commands import SCRIPTS

FEATURES = 8


def tool(name: str) -> str:
    return str(Path(os.environ["EDGEPOOL_TEST_DATA"], "tools", name))


def _cached(name: str, make: Callable[[Path], object]) -> Path:
    path = user_cache_path("edgepool-benchmarks", ensure_exists=True) / name
    if not path.exists():
        make(partial := path.with_name(f"{os.getpid()}-{name}"))
        partial.rename(path)
    return path


def photos(count: int, size: str) -> Path:
    command = [sys.executable, tool("make_photos.py"), "--size", size]
    return _cached(
        f"photos-{count}-{size}", lambda path: subprocess.check_call([*command, path, str(count)])
    )


def sentences(count: int) -> Path:
    """Runs of words from Python's manual: mostly 5 to 40 words, and a few paragraphs."""

    def make(path: Path) -> None:
        words = re.findall(r"[A-Za-z]+[,.]?", " ".join(pydoc_data.topics.topics.values()))
        random = np.random.default_rng(0)
        lengths = random.lognormal(np.log(14), 0.7, count).clip(2, 150).astype(int)
        starts = random.integers(0, len(words) - 150, count)
        runs = (words[start : start + n] for start, n in zip(starts, lengths, strict=True))
        path.write_text("".join(" ".join(run) + "\n" for run in runs))

    return _cached(f"sentences-{count}.txt", make)


def table(count: int) -> Path:
    values = np.random.default_rng(0).normal(size=(count, FEATURES))
    header = ",".join(f"x{column}" for column in range(FEATURES))
    return _cached(
        f"table-{count}.csv",
        lambda path: np.savetxt(path, values, "%.5f", ",", header=header, comments=""),
    )


def forest(python: str) -> Path:
    """`python` has scikit-learn and skl2onnx."""
    command = [python, SCRIPTS, "train_forest", str(table(10_000))]
    return _cached("forest.onnx", lambda path: subprocess.run([*command, path], check=True))


def perceptron() -> Path:
    """8 features, 32 hidden units and 3 scores."""
    random = np.random.default_rng(0)
    weights = {"a": random.normal(size=(FEATURES, 32)), "b": random.normal(size=(32, 3))}
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "a"], ["hidden"]),
            helper.make_node("Relu", ["hidden"], ["active"]),
            helper.make_node("MatMul", ["active", "b"], ["y"]),
        ],
        "perceptron",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", FEATURES])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 3])],
        [numpy_helper.from_array(np.float32(x), name) for name, x in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return _cached("perceptron.onnx", lambda path: onnx.save(model, path))
