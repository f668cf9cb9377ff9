"""What makes saved rows those of the same job."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.options import JobOptions
from edgepool.recipes.assembly import assemble
from edgepool.recipes.intake import for_tensors
from tests.support.tflite_file import Op, T, given, result, write

EXTERNAL = Path(__file__).parents[2] / "scheduler/importers/cases/external_weights"


def recipe(model="model.onnx", inputs="input.npy", **options):
    loaded = JobModel(model, JobOptions.of(**options))
    return loaded.digest(open_inputs(loaded, inputs).pipeline)


def test_a_later_release_recognises_the_job():
    """Rows saved by 0.1.0 carry this digest, whatever has become of the passes since."""
    shutil.copytree(EXTERNAL, ".", dirs_exist_ok=True)
    assert recipe(top_k=2, batch_size=5).startswith("7e2b056b2c6dc16f661ed74d")


def test_external_weights_are_part_of_the_model():
    shutil.copytree(EXTERNAL, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    before = recipe()
    (-np.fromfile("weights.bin", np.float32)).tofile("weights.bin")
    assert recipe() != before


@pytest.mark.parametrize("named", [None, "config.json"])
def test_so_is_its_preprocessing_config(cases, named):
    shutil.copyfile(cases / "identity_32.onnx", "model.onnx")
    Image.new("RGB", (40, 40)).save("photo.png")
    recipes = set()
    for mean in (0.4, 0.5):
        config = {"input_size": [3, 32, 32], "mean": [mean] * 3, "std": [0.2] * 3}
        Path("config.json").write_text(json.dumps(config))
        recipes.add(recipe(inputs="photo.png", preprocess=named))
    assert len(recipes) == 2


@pytest.mark.parametrize("weights_are_data", [False, True])
def test_only_a_model_whose_rounding_changed_is_another_job(weights_are_data):
    x, w = np.ones((1, 32), np.int8), np.ones((4, 32), np.int8)
    inputs = [given(x, 0.02), given(w, 0.03) if weights_are_data else T(w, scale=0.03), None]
    op = Op("FULLY_CONNECTED", inputs, [result(np.int8, 0.13)], ("FullyConnected", {}))
    loaded = JobModel(write(Path("model.tflite"), [op]), JobOptions())
    row = {p.name: TensorInfo(np.dtype(np.int8), p.dims) for p in loaded.graph.inputs}
    revisions = assemble(for_tensors(loaded.graph, row), None, loaded.options).revisions
    assert bool(revisions) == weights_are_data
