"""The benchmark models agree with ONNX Runtime, on one backend alone."""

import numpy as np
import pytest

import edgepool
from benchmarks.runtimes import onnx_runtime


def assert_agree(actual, expected):
    for name, values in expected.items():
        assert actual[name].shape == values.shape
        for ours, theirs in zip(actual[name], values, strict=True):
            assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2"])
def test_image_model(benchmark_model, fast_backend, name):
    """`neon` picks other methods for many rows than for one."""
    count = 19 if fast_backend == "neon" else 2
    rows = np.random.default_rng(0).standard_normal((count, 3, 224, 224), np.float32)
    session = edgepool.Session(benchmark_model(name), [fast_backend], threads=2)
    expected = onnx_runtime(benchmark_model(name))({"input": rows})
    assert_agree(session.map({"input": rows}), expected)
    assert_agree(session.run({"input": rows[:1]}), {"logits": expected["logits"][:1]})
    assert session.backends_used == {fast_backend}


def test_minilm_as_batch_and_length_vary(benchmark_model, fast_backend):
    session = edgepool.Session(benchmark_model("minilm"), [fast_backend])
    peer, rng = onnx_runtime(benchmark_model("minilm")), np.random.default_rng(0)
    for count, length, call in ((3, 21, session.map), (2, 70, session.run), (1, 1, session.map)):
        mask = np.arange(length) < rng.integers(1, length + 1, (count, 1))
        ids = rng.integers(0, 30522, mask.shape)
        rows = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": ids % 2,
        }
        assert_agree(call(rows), peer(rows))
    assert session.backends_used == {fast_backend}
