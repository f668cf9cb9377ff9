"""The examples as a user runs them, and one job in both of its modes."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_classify_folder(data, benchmark_model):
    names = (data / "corpus/labels/imagenet_labels.txt").read_text().splitlines()[1:]
    Path("labels.txt").write_text("\n".join(names))
    arguments = benchmark_model("mobilenet_v2"), "labels.txt", data / "corpus/photos", "out.csv"
    example(EXAMPLES / "classify_folder.sh", *arguments)
    with open("out.csv", newline="") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert rows["parrot.jpg"]["label_1"] == "macaw"
    assert 0.5 < float(rows["parrot.jpg"]["score_1"]) <= 1


def test_embed_column():
    texts = "key;text\na;The cat sleeps.\nb;Interest rates rose, again.\nc;A kitten takes a nap.\n"
    Path("texts.csv").write_text(texts)
    example(EXAMPLES / "embed_column.sh", "texts.csv", "text", "key", "out.parquet")
    ids, (cat, rates, kitten) = pq.read_table("out.parquet").to_pydict().values()
    assert ids == ["a", "b", "c"]
    assert np.dot(cat, kitten) > 0.5 > np.dot(cat, rates)


def test_boxes_are_in_the_photos_own_pixels(data, lines):
    """The cat is pasted at a known place in a wide photo, which is stored on its side."""
    canvas, exif = Image.new("RGB", (1600, 700), "white"), Image.Exif()
    cat = Image.open(data / "corpus/photos/cat.bmp").resize((600, 500))
    Path("photos").mkdir()
    cat.save("photos/alone.png")
    canvas.paste(cat, (900, 100))
    exif[0x0112] = 6
    canvas.transpose(Image.Transpose.ROTATE_90).save("photos/wide.jpg", exif=exif)
    model = data / "corpus/models/yolox_nano.onnx"
    example(EXAMPLES / "detect_objects.sh", model, "photos", "boxes.jsonl", "check")
    best = {found["id"]: found["objects"][0] for found in lines("boxes.jsonl")}
    assert Image.open("check/wide.jpg").size == canvas.size
    assert best["alone.png"]["index"] == 15  # COCO's cat.
    moved = np.add(best["alone.png"]["box"], [900, 100, 900, 100])
    np.testing.assert_allclose(best["wide.jpg"]["box"], moved, atol=40)


def test_workers_give_what_this_process_does(run, cases, lines):
    job = cases / "identity_32.onnx", cases / "photos", "--preprocess=imagenet", "--geometry"
    run(*job, "-o", "here.npz", "--threads=3", "--batch-size=7", expect=3, backends="neon")
    run(*job, "-o", "pool.npz", "--workers=2", expect=3, backends="neon")
    again = run(*job, "-o", "pool.npz", "--workers=2", "--retry-failed", expect=3, backends="neon")
    assert (again.summary["resumed"], again.summary["tasks"]) == (6, 1)
    for name, array in np.load("here.npz").items():
        np.testing.assert_array_equal(np.load("pool.npz")[name], array)
    assert lines("pool.npz.errors.jsonl") == lines("here.npz.errors.jsonl")


def test_classify_table(cases):
    exports = cases / "exports"
    arguments = exports / "people_forest.onnx", exports / "people.csv", "out.parquet"
    example(EXAMPLES / "classify_table.sh", *arguments)
    rows = pq.read_table("out.parquet").to_pylist()
    with open(exports / "predicted.csv", newline="") as file:
        classes = [row["people_forest"] for row in csv.DictReader(file)]
    assert [row["top"][0]["label"] for row in rows] == classes
    assert list(rows[0]) == ["id", "age", "fare (usd)", "sex", "port", "deck", "top"]


def test_embed_dataframe():
    printed = example(sys.executable, EXAMPLES / "embed_dataframe.py")
    assert "Failed: {'T3': " in printed
    assert "Most alike: T1 T4" in printed


def test_search_documents():
    Path("notes").mkdir()
    filler = "Interest rates rose again this quarter, and the banks did well. " * 40
    Path("notes/money.txt").write_text(filler)
    Path("notes/diary.md").write_text(filler + "A wren is a small brown bird with a loud song.")
    printed = example(
        sys.executable, EXAMPLES / "search_documents.py", "notes", "Which bird sings?"
    )
    assert "diary.md" in (best := printed.splitlines()[0])
    assert "wren" in best
