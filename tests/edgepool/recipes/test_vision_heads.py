"""Objects on every way that a job takes, in every format, and through a second model."""

import csv
import json
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import edgepool
from edgepool.scheduler.errors import NoWorker
from tests.support.detectors import (
    CELLS,
    IN_PHOTO,
    dense_rows,
    photo,
    write_colour_classifier,
    write_detector,
)
from tests.support.media import write_video

THEN = "colours.onnx --preprocess unit"
COLOURS = [[1, 0, 0], [1, 0, 0], [0, 0, 1]]
RECORDS = [{"id": "a.png", "objects": []}, {"id": "b.png", "objects": IN_PHOTO}]
WITH_TOP = [
    found | {"top": [{"index": index, "label": None, "score": 1}]}
    for found, index in zip(IN_PHOTO, (0, 0, 2), strict=True)
]


@pytest.fixture
def detector(model):
    Path("photos").mkdir()
    Image.new("RGB", (64, 64)).save("photos/a.png")
    photo().save("photos/b.png")
    write_colour_classifier(model)
    return write_detector(model, {"y": dense_rows(CELLS).T})


def table(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_every_format_holds_the_objects(run, detector, lines):
    for suffix in ("jsonl", "parquet", "csv", "npz", "coco.json"):
        run(detector, "photos", "--detect", "-o", f"out.{suffix}")
    assert lines("out.jsonl") == pq.read_table("out.parquet").to_pylist() == RECORDS
    header, first, *rest = table("out.csv")
    assert header == ["id", "index", "label", "score", "left", "top", "right", "bottom"]
    assert (first, len(rest)) == (["b.png", "1", "bee", "0.9", "16.0", "16.0", "48.0", "48.0"], 2)
    with np.load("out.npz") as out:
        assert out["object_count"].tolist() == [0, 3]
        for field in IN_PHOTO[0]:
            assert out[f"object_{field}"].tolist() == [found[field] for found in IN_PHOTO]
    coco = json.loads(Path("out.coco.json").read_text())
    assert coco["images"][1] == {"id": 2, "file_name": "b.png", "width": 128, "height": 64}
    assert coco["categories"][1] == {"id": 1, "name": "bee"}
    box = {"bbox": [16, 16, 32, 32], "area": 1024, "iscrowd": 0, "score": 0.9}
    assert coco["annotations"][0] == {"id": 1, "image_id": 2, "category_id": 1, **box}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "npz", "coco.json"])
def test_a_job_that_finds_nothing_writes_every_format(run, detector, suffix):
    run(detector, "photos/a.png", "--detect", "--then", THEN, "-o", f"out.{suffix}")
    Path("photos/a.png").write_bytes(b"broken")
    run(detector, "photos/a.png", "--detect", "--then", THEN, "-o", f"no.{suffix}", expect=3)


@pytest.mark.parametrize("then", [THEN, f"{THEN} --top-k 2"])
def test_a_second_models_columns_are_there_without_objects(run, detector, then):
    def layouts(photos):
        for suffix in ("csv", "parquet", "npz"):
            run(detector, photos, "--detect", "--then", then, "--overwrite", "-o", f"o.{suffix}")
        with np.load("o.npz") as arrays:
            shapes = {name: x.shape[1:] for name, x in arrays.items()}
        frame = edgepool.Pipeline(detector, detect=True, then=then)(photos).to_pandas()
        return table("o.csv")[0], pq.read_schema("o.parquet"), shapes, list(frame)

    assert layouts("photos/a.png") == layouts("photos")


def test_a_coco_file_needs_objects(run, detector):
    assert "Add --detect" in run(detector, "photos", "-o", "a.coco.json", expect=2).message


def test_a_second_models_results_go_in_each_object(run, detector, lines, monkeypatch):
    monkeypatch.setattr("edgepool.outputs.journal._PIECE_ROWS", 1)  # The first has no objects.
    for suffix in ("jsonl", "parquet", "csv", "npz"):
        job = detector, "photos", "--detect", "--then"
        run(*job, f"{THEN} --top-k 1", "-o", f"top.{suffix}")
        run(*job, THEN, "-o", f"raw.{suffix}")
    for read in (lines, lambda name: pq.read_table(name.replace("jsonl", "parquet")).to_pylist()):
        assert [record["objects"] for record in read("top.jsonl")] == [[], WITH_TOP]
        assert [x["outputs"]["y"] for x in read("raw.jsonl")[1]["objects"]] == COLOURS
    assert [row[8] for row in table("top.csv")] == ["index_1", "0", "0", "2"]
    assert [row[10] for row in table("raw.csv")] == ["y_2", "0.0", "0.0", "1.0"]
    assert np.load("top.npz")["object_top_index"].tolist() == [[0], [0], [2]]
    assert np.load("raw.npz")["object_y"].tolist() == COLOURS


@pytest.mark.parametrize("words", ["--topk 1", "--top-k one", "--top-k", "more", "'open", "--help"])
def test_a_mistake_in_the_second_models_options_is_refused(refusal, detector, words):
    assert "--then" in refusal(detector, "photos", "--detect", "--then", f"{THEN} {words}")


def test_objects_are_cut_from_the_full_size_photo(detector, identity):
    stripes = np.zeros((2048, 4096, 3), np.uint8)
    stripes[:, ::2] = 255  # A reduced copy of this is grey.
    stripes[:256] = 255
    Image.fromarray(stripes).save("stripes.jpg", quality=95)
    second = edgepool.Pipeline(identity(1024, 1024, 3, dtype="uint8"))
    detect = edgepool.Pipeline(
        detector, detect=True, classes="bee", then=second, backends="reference"
    )
    ((found,),) = detect(["stripes.jpg"])["objects"]
    np.testing.assert_allclose(found["outputs"]["y"][::64], stripes[512:1536:64, 512:1536], atol=9)


def test_results_in_python(detector):
    second = edgepool.Pipeline("colours.onnx", preprocess="unit", top_k=1)
    detect = edgepool.Pipeline(detector, detect=True, then=second, backends="reference")
    results = detect("photos")
    assert (list(results), results["objects"].tolist()) == (["objects"], [[], WITH_TOP])
    frame = results.to_pandas()
    assert frame[["id", "label", "right", "index_1"]].values.tolist()[2] == ["b.png", "ant", 120, 2]
    assert list(detect.stream(iter([photo()]))) == [{"id": 0, "objects": WITH_TOP}]
    assert detect([b"broken"], partial=True).to_pandas().empty


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.csv", "out.coco.json"])
def test_an_updated_folder_may_gain_its_first_video_and_lose_its_last(run, detector, out):
    job = detector, "photos", "--detect", "--then", f"{THEN} --top-k 1", "-o"
    run(*job, out, "--update")
    write_video("photos/c.mp4")
    assert run(*job, out, "--update").summary["resumed"] == 2
    photo().save("photos/d.png")
    run(*job, f"fresh.{out}")
    Path("photos/c.mp4").unlink()
    summary = run(*job, out, "--update").summary
    assert summary["resumed"] == summary["rows"] - 1
    assert Path(out).read_bytes() == Path(f"fresh.{out}").read_bytes()


def test_a_changed_second_model_is_another_job(run, detector):
    job = detector, "photos", "--detect", "--update", "-o", "out.jsonl", "--then"
    run(*job, THEN)
    assert run(*job, THEN).summary["resumed"] == 2
    assert "have changed" in run(*job, f"{THEN} --bgr", expect=2).message


@pytest.mark.parametrize("split", ["auto", "workload"])
def test_on_a_pool_each_model_is_routed_by_its_own_needs(pair, detector, split):
    options = {"detect": True, "split": split, "draw": "drawn"}
    with edgepool.Pool(pair.url) as pool:
        job = pool.submit(detector, "photos", then=f"{THEN} --top-k 1 --require camera", **options)
        stages = job.status()["stages"]
        assert ["camera" in stages[at]["capability"] for at in (0, -1)] == [False, True]
        assert pool.job(job.id).result()["objects"].tolist() == [[], WITH_TOP]
        assert sorted(path.name for path in Path("drawn").iterdir()) == ["a.jpg", "b.jpg"]
        with pytest.raises(NoWorker, match="tag absent"):
            pool.run(detector, "photos", then=f"{THEN} --require absent", **options)


def test_only_the_objects_come_back_from_a_pool(pair, detector):
    with edgepool.Pool(pair.url) as pool:
        assert sum(x.nbytes for x in pool.submit(detector, "photos", detect=True).batches()) < 200


@pytest.mark.parametrize("where", ["here", "auto", "workload"])
def test_the_frames_of_a_video(run, detector, lines, request, where):
    with av.open("clip.mkv", "w") as video:
        stream = video.add_stream("mjpeg", 2, width=128, height=64, pix_fmt="yuvj444p")
        for image in (Image.new("RGB", (128, 64)), photo(), photo()):
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode())
    job = [detector, "clip.mkv", "--detect", "--then", f"{THEN} --top-k 1", "--draw", "drawn"]
    if where != "here":
        job += ["--pool", request.getfixturevalue("pair").url, "--split", where]
    for suffix in ("jsonl", "csv", "coco.json"):
        run(*job, "-o", f"out.{suffix}", backends=None)
    found = [(x["time"], [y["top"][0]["index"] for y in x["objects"]]) for x in lines("out.jsonl")]
    assert found == [(0, []), (0.5, [0, 0, 2]), (1, [0, 0, 2])]
    assert [row[1] for row in table("out.csv")] == ["frame", *"111222"]
    assert json.loads(Path("out.coco.json").read_text())["images"][2]["frame"] == 2
    assert sorted(x.name for x in Path("drawn/clip").iterdir()) == [f"{n:06}.jpg" for n in range(3)]
