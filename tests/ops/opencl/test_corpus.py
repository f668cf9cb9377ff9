"""Real models, wholly on the device."""

import numpy as np
import pytest

import edgepool
from tests.scheduler.importers.test_corpus import MODELS, TOLERANCES, model_and_rows
from tests.support.onnx_text import assert_close, floats

QUICK = ("mnist", "mobilenet_v1_025_128_uint8", "mp_blazeface", "squeezenet_fp16", "tiny_kws_int8")

# YOLOX magnifies rounding: float32 in its first depthwise layer alone moves its output by 1e-4.
ALLOWED = TOLERANCES | {"yolox_nano": 3e-4}


def both(path):
    return [edgepool.Session(path, backend) for backend in ("opencl", "reference")]


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_agrees_with_the_reference_on_opencl_alone(data, name):
    path, port, rows = model_and_rows(data, name, 2)
    actual, expected = (session.map({port: rows}) for session in both(path))
    for key, values in expected.items():
        assert_close(actual[key], values, 0 if "int8" in name else ALLOWED.get(name, 1e-4))


@pytest.mark.slow
def test_speech_on_opencl_alone(data):
    inputs = {"input": floats(2, 576) / 4, "state": floats(2, 2, 128) / 4, "sr": np.array(16000)}
    actual, expected = (s.run(inputs) for s in both(data / "corpus" / "models" / "silero_vad.onnx"))
    for key, values in expected.items():
        assert_close(actual[key], values, 1e-4)
