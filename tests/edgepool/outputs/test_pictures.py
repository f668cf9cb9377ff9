"""The files of `--draw` and `--masks`."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgepool
from edgepool.outputs.sink import FileSink
from tests.support.detectors import CELLS, dense_rows, photo, write_detector


@pytest.fixture
def detector(model):
    return write_detector(model, {"y": dense_rows(CELLS).T})


def files(folder):
    return sorted(str(x.relative_to(folder)) for x in Path(folder).rglob("*") if x.is_file())


def archive(names):
    photo().save(content := io.BytesIO(), "PNG")
    with zipfile.ZipFile("photos.zip", "w") as zipped:
        for name in names:
            zipped.writestr(name, content.getvalue())
    return "photos.zip"


def test_boxes_are_drawn_on_the_photo(run, detector):
    run(detector, archive(["trip/a.png"]), "--detect", "--draw", "drawn", "-o", "out.jsonl")
    drawn = np.asarray(Image.open("drawn/trip/a.jpg"), int)
    changed = np.abs(drawn - np.asarray(photo())).sum(axis=2) > 100
    assert changed[48, 20:44].all()
    assert not changed[54:, :56].any()


def test_any_id_gets_a_file_of_its_own_inside_the_folder(run, detector, tmp_path):
    names = ["a.png", "a.jpg", "A.png", "b.png", "b.jpg/c.png", "x" * 300 + ".png", "c\\d\n.png"]
    names += [f"{tmp_path}/absolute.png", "link/e.png", "mine.png"]
    Path("lists").mkdir()
    photo().save("up.png")
    Path("lists/photos.txt").write_text("../up.png\n")
    Path("elsewhere").mkdir()
    Path("drawn").mkdir()
    Path("drawn/link").symlink_to("../elsewhere")
    Path("drawn/mine.jpg").write_text("not a picture of edgepool's")
    job = detector, archive(names), "lists/photos.txt", "--detect", "--draw", "drawn"
    before = files(".")
    for _ in range(2):
        assert run(*job, "-o", "out.jsonl", "--overwrite").summary["rows"] == len(names) + 1
        assert len({name.casefold() for name in files("drawn")}) == len(names) + 2
    assert {x for x in files(".") if not x.startswith("drawn/")} - set(before) == {"out.jsonl"}
    assert Path("drawn/mine.jpg").read_text().startswith("not a picture")


def test_two_runs_do_not_share_a_file(run, detector):
    for name in ("a.png", "a.bmp"):
        photo().save(name)
        run(detector, name, "--detect", "--draw", "drawn", "-o", f"{name}.jsonl")
    assert len(files("drawn")) == 2


def test_a_resumed_job_leaves_every_file(run, detector, monkeypatch, lines):
    job = detector, archive(f"{n}.png" for n in range(5)), "--detect", "--draw", "drawn"
    keep = FileSink.keep

    def interrupted(sink, batch):
        keep(sink, batch)
        if 2 in batch.rows:
            raise KeyboardInterrupt
        return 1

    with monkeypatch.context() as patch:
        patch.setattr(FileSink, "keep", interrupted)
        run(*job, "--batch-size", 1, "-o", "out.jsonl", expect=130)
    assert run(*job, "-o", "out.jsonl").summary["resumed"] == 3
    assert files("drawn") == [f"{n}.jpg" for n in range(5)]
    assert [len(record["objects"]) for record in lines("out.jsonl")] == [3] * 5


SEGMENTERS = {
    "classes first": ([("Identity", ["x"], "y")], 0, 2),
    "classes last": ([("Transpose", ["x"], "y", {"perm": [0, 2, 3, 1]})], 0, 2),
    "indices": ([("ArgMax", ["x"], "y", {"axis": 1, "keepdims": 0})], 0, 2),
    "one chance": ([("Slice", ["x", "zero", "one", "one"], "y")], 1, 0),
}


@pytest.mark.parametrize("resize", [None, "letterbox"])
@pytest.mark.parametrize("kind", SEGMENTERS)
def test_a_mask_has_the_classes_at_the_photos_size(run, model, lines, kind, resize):
    nodes, left, right = SEGMENTERS[kind]
    path = model({"x": ("float32", [1, 3, 16, 16])}, nodes, constants={"zero": [0], "one": [1]})
    image = photo()
    image.paste("blue", (32, 0, 64, 64))
    image.save("a.png")
    how = "--preprocess", "unit", *(["--resize", resize] if resize else [])
    run(path, "a.png", *how, "--masks", "masks", "--draw", "drawn", "-o", "out.jsonl")
    expected = np.tile(np.repeat([left, right], [32, 96]), (64, 1))
    np.testing.assert_array_equal(Image.open("masks/a.png"), expected)
    shares = [(x["index"], x["share"]) for x in lines("out.jsonl")[0]["classes"]]
    assert shares == [(right, 0.75), (left, 0.25)]
    assert Image.open("drawn/a.jpg").size == image.size


def test_a_mask_marks_what_a_crop_left_out(model):
    path = model({"x": ("float32", [1, 3, 16, 16])}, [("Identity", ["x"], "y")])
    options = {"preprocess": "unit", "resize": "crop", "backends": "reference"}
    edgepool.Pipeline(path, masks="masks", **options)([photo()])
    mask = np.asarray(Image.open("masks/0.png"))
    np.testing.assert_array_equal(mask[0], np.repeat([255, 0, 2, 255], 32))
