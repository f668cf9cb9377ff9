"""Real models, against the runtimes that they were made for."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import edgepool
from benchmarks.runtimes import corpus_inputs, litert, onnx_runtime, own_runtime, sample_rows
from edgepool.ops.neon.machine import supported
from edgepool.ops.runtime.survey import survey_assuming
from edgepool.scheduler.importers import load_model
from tests.scheduler.importers.onnx.test_operators import BRANCH, HALVING
from tests.support.onnx_text import assert_close, build, floats, ints

MODELS = """deeplabv3_dm05_uint8 lstm_mnist_int8 mnist mobilenet_v1_025_128_uint8 mobilenet_v2_int8
    mp_blazeface mp_hand_landmark_lite mp_selfie_segmentation ppocr_cls ppocr_det shufflenet_v2_int8
    squeezenet_fp16 super_resolution tiny_ad_int8 tiny_kws_f32 tiny_kws_int8 tiny_resnet8_f32
    tiny_resnet8_int8 ultraface_rfb320 yolox_nano yunet_n_dynamic""".split()  # noqa: SIM905
TOLERANCES = {"squeezenet_fp16": 2e-3, "shufflenet_v2_int8": 0.02}
KERNEL_SETS = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF")


def model_and_rows(data, name, count):
    path, (port,) = next(item for item in corpus_inputs(data).items() if item[0].stem == name)
    rows = sample_rows(data, port, count)
    return path, port["name"], rows * 255 if name == "yolox_nano" else rows  # It takes raw pixels.


def each_row(run, name, rows):
    results = [run({name: row[np.newaxis]}) for row in rows]
    return {key: np.concatenate([result[key] for result in results]) for key in results[0]}


def distance(a, b):
    return np.abs(a.astype(float) - b).mean()


@pytest.mark.parametrize("name", MODELS)
def test_agrees_on_neon_alone(data, name):
    path, port, rows = model_and_rows(data, name, 3)
    actual = each_row(edgepool.Session(path, "neon", 1).run, port, rows)
    if path.suffix == ".onnx" or not ("int8" in name or name == "tiny_kws_f32"):
        own = onnx_runtime(path, exact=True) if path.suffix == ".onnx" else litert(path)
        for key, expected in each_row(own, port, rows).items():
            assert_close(actual[key], expected, TOLERANCES.get(name, 1e-4))
        return
    sets = [each_row(litert(path, kernels), port, rows) for kernels in KERNEL_SETS]
    for key, y in actual.items():
        assert (y.dtype, y.shape) == (sets[0][key].dtype, sets[0][key].shape)
        spread = max(distance(a[key], b[key]) for a in sets for b in sets)
        assert distance(y, sets[0][key]) <= spread


@pytest.mark.parametrize("name", MODELS)
def test_rows_in_a_batch_give_what_they_give_alone(data, name):
    path, port, rows = model_and_rows(data, name, 3)
    session = edgepool.Session(path, "neon", 1)
    together = session.map({port: rows})
    for key, alone in each_row(session.map, port, rows).items():
        assert_close(together[key], alone, 0 if "int8" in name else TOLERANCES.get(name, 1e-4))


@pytest.mark.parametrize(
    "name", [name for name in MODELS if "int8" in name and "deeplab" not in name]
)
def test_an_integer_model_gives_the_bytes_of_its_definition(data, name):
    path, port, rows = model_and_rows(data, name, 1)
    fast, exact = (
        edgepool.Session(path, backend).run({port: rows}) for backend in ("neon", "reference")
    )
    np.testing.assert_equal(fast, exact)


def digest_of_integer_models(data):
    digest = hashlib.sha256()
    for name in (name for name in MODELS if "int8" in name):
        path, port, rows = model_and_rows(Path(data), name, 3)
        for y in edgepool.Session(path, "neon", 1).map({port: rows}).values():
            digest.update(y.tobytes())
    return digest.hexdigest()


@pytest.mark.slow
def test_every_instruction_set_gives_the_same_bytes(data):
    script = f"import {__name__} as tests; print(tests.digest_of_integer_models({str(data)!r}))"
    expected = digest_of_integer_models(data)
    for name in supported():
        environment = {**os.environ, "EDGEPOOL_ISA": name}
        command, root = [sys.executable, "-c", script], Path(__file__).parents[3]
        assert (
            subprocess.check_output(command, env=environment, cwd=root, text=True).strip()
            == expected
        )


@pytest.mark.parametrize(("rate", "length"), [(16000, 576), (8000, 288)])
def test_speech_with_its_state_carried(data, rate, length):
    path = data / "corpus" / "models" / "silero_vad.onnx"
    session, oracle = edgepool.Session(path, "neon", 1), own_runtime(path)
    state = np.zeros((2, 2, 128), np.float32)
    for chunk in floats(3, 2, length) / 4:
        inputs = {"input": chunk, "state": state, "sr": np.array(rate)}
        actual, expected = session.run(inputs), oracle(inputs)
        for key, values in expected.items():
            assert_close(actual[key], values, 1e-4)
        state = expected["stateN"]


def test_every_model_can_be_planned_without_being_told_its_sizes(data):
    for path in corpus_inputs(data):
        found = survey_assuming(load_model(path), {})
        assert any(surveyed.ops for surveyed in found.nodes)
        assert not any(surveyed.refusal("neon") for surveyed in found.nodes)


def test_the_integer_lstm_reads_digits(data):
    digits = np.load(data / "corpus" / "data" / "mnist_1000.npz")
    images, labels = digits.values()
    session = edgepool.Session(data / "corpus" / "models" / "lstm_mnist_int8.tflite", "neon")
    (scores,) = session.map({session.inputs[0].name: images.reshape(-1, 28, 28)}).values()
    assert (scores.argmax(1) == labels).mean() >= 0.984


def test_dynamically_quantised_minilm(benchmark_model):
    path = benchmark_model("minilm_int8")
    tokens = np.random.default_rng(0).integers(1000, 9000, (3, 24))
    rows = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    (states,) = edgepool.Session(path, "neon", 1).map(rows).values()
    oracle = own_runtime(path)
    for index, ours in enumerate(states):
        (theirs,) = oracle({name: x[index : index + 1] for name, x in rows.items()}).values()
        assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.99


@pytest.fixture(scope="module")
def pool():
    with edgepool.Pool.local(workers=1, backends="neon") as pool:
        yield pool


QUICK = ("lstm_mnist_int8", "mnist", "tiny_resnet8_int8")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_through_a_pool_with_a_task_for_each_workload(data, pool, name):
    path, port, rows = model_and_rows(data, name, 2)
    pooled = pool.submit(path, {port: rows}, split="workload", backends="neon").result()
    for key, expected in edgepool.Session(path, "neon", 1).map({port: rows}).items():
        assert_close(pooled[key], expected, 0 if "int8" in name else TOLERANCES.get(name, 1e-4))


def test_branches_loops_and_boxes_through_a_pool(pool, tmp_path):
    numbers = {"zero": 0, "factor": 0.5, "one": 1, "o": [0.3], "t": [0.8]}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    constants |= {
        "w": floats(4, 4),
        "go": np.array(True),
        "n": ints(9),
        "b": np.abs(floats(1, 4, 4)),
    }
    boxes = "s = Unsqueeze(x, first) y = NonMaxSuppression(b, s, n, o, t)"
    rows = {"x": floats(5, 4) * 3}
    for nodes in (BRANCH, HALVING, boxes):
        onnx.save(
            build(nodes, rows, constants | {"first": ints(0)}), path := tmp_path / "model.onnx"
        )
        pooled = pool.submit(path, rows, split="workload", backends="neon").result()["y"]
        for ours, local in zip(pooled, edgepool.Session(path, "neon").map(rows)["y"], strict=True):
            assert_close(ours, local)
