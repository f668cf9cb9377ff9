"""A detector, a recent mobile network, a vision transformer and a sound model, on one thread.

    python -m benchmarks.families [--data FOLDER] [--profile] [NAME...]

It compares as `benchmarks.corpus` does.
"""

import functools

import numpy as np

from benchmarks.corpus import compare_all
from benchmarks.models import model_path
from benchmarks.runtimes import sample_rows

YAMNET_WINDOW = 15600


def photos(data, name, side, rows):
    return {name: sample_rows(data, {"shape": [1, 3, side, side], "dtype": "float32"}, rows)}


def windows(rows):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (rows, YAMNET_WINDOW))
    return {"waveform_binary": noise.astype(np.float32)}


def models(data):
    folder = data / "jobs" / "models"
    yield "yolo11n", folder / "yolo11n.onnx", functools.partial(photos, data, "images", 320)
    mobilenet = folder / "mobilenet_v4" / "model.onnx"
    yield "mobilenet_v4", mobilenet, functools.partial(photos, data, "x", 224)
    yield "yamnet", folder / "yamnet.tflite", windows
    yield "vit", model_path("vit"), functools.partial(photos, data, "input", 224)


if __name__ == "__main__":
    compare_all(__doc__, models)
