"""What a model says of itself is used, and an option overrides it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from PIL import Image

import edgepool
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import open_inputs
from edgepool.options import JobOptions
from edgepool.recipes.description import Description

SCORES = np.float32([[0.7, 0.2, 0.1], [0.1, 0.4, 0.5], [0.1, 0.1, 0.1]])
NAMES = {"id2label": {"0": "ant", "1": "bee", "2": "cat"}}


def labels(path, **options):
    return edgepool.Pipeline(path, top_k=1, backends="reference", **options)({"x": SCORES}).get(
        "top_label"
    )


def test_names_come_from_the_config_unless_an_option_gives_them(identity):
    Path("config.json").write_text(json.dumps(NAMES))
    Path("own.txt").write_text("a\nb\nc\n")
    assert labels(identity(3)).ravel().tolist() == ["ant", "cat", "ant"]
    assert labels(identity(3), labels="own.txt").ravel().tolist() == ["a", "c", "a"]


@pytest.mark.parametrize("config", ['{"id2label": {"0": "ant"}}', "[1]", "{", '{"id2label": 3}'])
def test_a_config_of_something_else_names_nothing(identity, config):
    Path("config.json").write_text(config)
    assert labels(identity(3)) is None


def test_the_models_own_names_are_no_part_of_a_saved_jobs_digest(identity):
    def digest():
        model = JobModel(identity(3), JobOptions.of(top_k=1))
        return model.digest(open_inputs(model, {"x": SCORES}).pipeline)

    without = digest()
    Path("config.json").write_text(json.dumps(NAMES))
    assert digest() == without


def test_ultralytics_metadata_gives_size_scaling_and_framing(model):
    path = model({"x": ("float32", [1, 3, "h", "w"])}, [("Identity", ["x"], "y")])
    exported = onnx.load(path)
    onnx.helper.set_model_props(exported, {"names": "{0: 'a'}", "stride": "32", "imgsz": "[8, 16]"})
    onnx.save(exported, path)
    white = [Image.new("RGB", (40, 40), "white")]
    (seen,) = edgepool.Pipeline(path, backends="reference")(white)["y"]
    np.testing.assert_allclose(seen[0, 0], [114 / 255] * 4 + [1] * 8 + [114 / 255] * 4, 1e-6)
    (seen,) = edgepool.Pipeline(path, backends="reference", preprocess="raw", size=4)(white)["y"]
    np.testing.assert_array_equal(seen, np.full((3, 4, 4), 255))


def test_tflite_metadata_and_packed_files(data):
    sound = Description(str(data / "jobs/models/yamnet.tflite"))
    assert (sound.sample_rate, sound.labels(521)[0], sound.labels(520)) == (16000, "Speech", None)
    boxes = Description(str(data / "jobs/models/yolo11n_int8.tflite"))
    assert (boxes.size, boxes.labels(80)[14]) == ((640, 640), "bird")
    assert Description(str(data / "corpus/models/mp_blazeface.tflite")).scaling == ((127.5,),) * 2


def test_min_score_drops_weaker_classes_in_every_format(run, identity, lines, refusal):
    Path("config.json").write_text(json.dumps(NAMES))
    np.save("x.npy", SCORES)
    for suffix in ("jsonl", "csv", "parquet", "npz"):
        run(identity(3), "x.npy", "--top-k", 2, "--min-score", 0.3, "-o", f"out.{suffix}")
    for records in (lines("out.jsonl"), pq.read_table("out.parquet").to_pylist()):
        assert [[x["label"] for x in r["top"]] for r in records] == [["ant"], ["cat", "bee"], []]
    rows = Path("out.csv").read_text().split()[1:]
    assert rows == ["0,0,ant,0.7,,,", "1,2,cat,0.5,1,bee,0.4", "2,,,,,,"]
    with np.load("out.npz") as out:
        assert out["top_index"].tolist() == [[0, -1], [2, 1], [-1, -1]]
        assert out["top_label"][0].tolist() == ["ant", ""]
    assert "Add --top-k" in refusal(identity(3), "x.npy", "--min-score", 0.3)
