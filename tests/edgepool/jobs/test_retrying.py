"""A second try keeps every finished row, whatever inputs it is given."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgepool.outputs import past_journals

OUT = "-o", "out.jsonl"


def paint(name, grey):
    Image.new("L", (4, 4), grey).save(f"album/{name}.png")


@pytest.fixture
def greys(lines):
    return lambda: {x["id"][:-4]: np.ravel(x["outputs"]["y"])[0] for x in lines("out.jsonl")}


@pytest.fixture
def failed(lines):
    return lambda: [error["id"] for error in lines("out.jsonl.errors.jsonl")]


@pytest.fixture
def retry(run, identity):
    """After a run on the photos 0 to 5, of which 2 and 4 were broken."""
    os.mkdir("album")
    for grey in range(6):
        paint(grey, grey)
    for name in "24":
        Path(f"album/{name}.png").write_text("broken")
    Path("list.txt").write_text("".join(f"album/{grey}.png\n" for grey in range(6)))
    path = identity(1, 1, 1)

    def retry(*arguments, expect=0, first="album"):
        if not Path("out.jsonl").exists():
            run(path, first, *OUT, "--preprocess=raw", expect=3)
        return run(path, *arguments, *OUT, "--preprocess=raw", "--retry-failed", expect=expect)

    return retry


def test_failed_photos_may_be_mended_or_removed(retry, greys, failed):
    assert "have changed" in retry("album", "--top-k=1", expect=2).message
    paint(2, 20)
    summary = retry("album", "--batch-size=1", expect=3).summary
    assert (summary["resumed"], summary["tasks"], failed()) == (4, 2, ["4.png"])
    os.remove("album/4.png")
    paint(5, 50)
    assert retry("album").summary["resumed"] == 4
    assert list(greys().items()) == [("0", 0), ("1", 1), ("2", 20), ("3", 3), ("5", 50)]
    assert sorted(os.listdir()) == ["album", "list.txt", "model.onnx", "out.jsonl"]


def test_mended_photos_may_be_named_one_by_one(retry, greys, failed):
    retry("album", expect=3)
    paint(2, 20)
    paint(4, 40)
    assert retry("album/4.png", expect=3).summary["rows"] == 6
    assert failed() == ["2.png"]
    retry("album/2.png")
    assert list(greys().items()) == list(zip("012345", [0, 1, 20, 3, 40, 5], strict=True))


def test_a_limit_drops_no_row(retry, greys, failed):
    retry("album", "--limit=1", expect=3)
    assert (list(greys()), failed()) == (list("0135"), ["2.png", "4.png"])
    retry("album", "--limit=1", "--overwrite")
    assert list(greys()) == ["0"]


def test_a_disk_that_is_gone_drops_no_row(retry, greys, lines):
    retry("list.txt", first="list.txt", expect=3)
    before = greys()
    os.rename("album", "away")
    for _ in range(2):
        retry("list.txt", expect=3)
        assert greys() == before
    assert "keeps this row's earlier result" in lines("out.jsonl.errors.jsonl")[0]["error"]
    os.rename("away", "album")
    for grey in (0, 2, 4):
        paint(grey, 10 + grey)
    retry("list.txt")
    assert list(greys().values()) == [10, 1, 12, 3, 14, 5]


def test_a_mended_cell_is_merged_in(run, identity):
    job = identity(2), "table.csv", "-o", "out.csv"
    Path("table.csv").write_text("a,b\n1,2\n3,?\n1,2\n5,6\n")
    run(*job, expect=3)
    assert run(*job, "--overwrite", expect=3).summary["resumed"] == 0
    Path("table.csv").write_text("a,b\n1,2\n3,4\n1,2\n7,8\n")
    assert run(*job, "--retry-failed").summary["resumed"] == 2
    expected = "id,y_0,y_1\n0,1.0,2.0\n1,3.0,4.0\n2,1.0,2.0\n3,7.0,8.0\n"
    assert Path("out.csv").read_text() == expected


@pytest.mark.parametrize("left", ["3,4\n", "1,2\n3,4\n5,6\n"])
def test_numbered_rows_that_would_be_lost_are_refused(run, identity, left):
    job = identity(2), "table.csv", "-o", "out.csv"
    Path("table.csv").write_text("a,b\n1,2\n3,?\n1,2\n5,6\n")
    run(*job, expect=3)
    before = Path("out.csv").read_text()
    Path("table.csv").write_text("a,b\n" + left)
    assert "would be lost" in run(*job, "--retry-failed", expect=2).message
    assert Path("out.csv").read_text() == before


def test_rows_with_ids_may_be_retried_from_a_table_of_their_own(run, identity, lines):
    job = identity(1), "table.csv", "--id-column=key", *OUT
    Path("table.csv").write_text("key,a\nx,1\ny,?\nx,3\nz,1\n")
    run(*job, expect=3)
    Path("table.csv").write_text("key,a\ny,2\n")
    run(*job, "--retry-failed")
    found = [(line["id"], *line["outputs"]["y"]) for line in lines("out.jsonl")]
    assert sorted(found) == [("x", 1), ("x", 3), ("y", 2), ("z", 1)]


@pytest.mark.parametrize(
    ("out", "option"), [("interrupted", "--wait"), ("failed", "--retry-failed")]
)
def test_what_the_first_release_saved_is_resumed(run, cases, lines, out, option):
    shutil.copytree(cases / "released", ".", dirs_exist_ok=True)
    summary = run("model.onnx", "table.csv", "-o", f"{out}.jsonl", option, expect=3).summary
    assert summary["resumed"] >= 16
    expected = [{"id": i, "outputs": {"y": [-i, -i - 0.5]}} for i in range(40) if i != 3]
    assert lines(f"{out}.jsonl") == expected


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.npz", "out.csv"])
def test_an_update_runs_only_what_is_new_and_drops_nothing(run, identity, out):
    def update(*options, expect=0):
        job = identity(1, 1, 1), "album", "--preprocess=raw", "--batch-size=1", "--update"
        summary = run(*job, "-o", out, *options, expect=expect).summary
        return summary.get("rows"), summary.get("resumed"), summary.get("tasks")

    os.mkdir("album")
    for grey in (1, 3, 5):
        paint(grey, grey)
    assert update() == (3, 0, 3)
    assert update() == (3, 3, 0)
    paint(2, 2)
    paint(3, 30)
    os.rename("album/1.png", "1.png")
    Path("album/4.png").write_text("broken")
    assert update(expect=3) == (5, 2, 3)
    os.remove("album/4.png")
    assert update() == (4, 4, 0)
    update("--top-k=1", expect=2)
    shutil.move("album", "away")
    os.mkdir("album")
    assert update() == (4, 4, 0)
    os.rename("1.png", "away/1.png")
    run(identity(1, 1, 1), "away", "--preprocess=raw", "-o", f"fresh.{out}")
    if not out.endswith("npz"):  # A zip holds the time at which it was written.
        assert Path(out).read_bytes() == Path(f"fresh.{out}").read_bytes()
    else:
        assert np.load(out)["y"].ravel().tolist() == [1, 2, 30, 5]


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.npz", "out.csv"])
def test_an_update_follows_a_plain_run(run, identity, out):
    job = identity(1, 1, 1), "album", "--preprocess=raw", "-o"
    os.mkdir("album")
    for grey in (1, 3, 5):
        paint(grey, grey)
    run(*job, out)
    assert not Path(f"{out}.resume").exists()
    assert "have changed" in run(*job, out, "--update", "--top-k=1", expect=2).message
    paint(2, 2)
    paint(3, 30)
    run(*job, f"fresh.{out}")
    os.remove("album/1.png")
    summary = run(*job, out, "--update").summary
    assert (summary["rows"], summary["resumed"]) == (4, 2)
    if out.endswith("npz"):
        assert np.load(out)["y"].ravel().tolist() == [1, 2, 30, 5]
    else:
        assert Path(out).read_bytes() == Path(f"fresh.{out}").read_bytes()


@pytest.mark.parametrize("fate", ["edited", "cut short", "removed"])
def test_an_update_needs_the_whole_journal_of_that_very_output(
    run, identity, monkeypatch, tmp_path, fate
):
    monkeypatch.setattr(past_journals, "cache_folder", lambda: tmp_path / "cache")
    (journals := tmp_path / "cache" / "journals").mkdir(parents=True)
    np.save("rows.npy", np.ones((2, 1), np.float32))
    job = identity(1), "rows.npy", *OUT
    run(*job)
    run(*job, "--overwrite")
    (kept,) = journals.iterdir()
    assert kept.stat().st_mode & 0o777 == 0o600
    assert b"recipe" not in kept.read_bytes()
    if fate == "edited":
        Path("out.jsonl").write_text("precious")
    elif fate == "cut short":
        kept.write_bytes(kept.read_bytes()[:-1])
    else:
        kept.unlink()
    before = Path("out.jsonl").read_bytes()
    assert "what out.jsonl was made from" in run(*job, "--update", expect=2).message
    assert Path("out.jsonl").read_bytes() == before
    assert not Path("out.jsonl.resume").exists()


def test_an_update_does_not_replace_what_it_knows_nothing_of(run, identity):
    np.save("rows.npy", np.ones((2, 1), np.float32))
    Path("out.jsonl").write_text("precious")
    job = identity(1), "rows.npy", *OUT, "--update"
    assert "--overwrite" in run(*job, expect=2).message
    assert Path("out.jsonl").read_text() == "precious"
    run(*job, "--overwrite")
    np.save("rows.npy", np.float32([[1], [1], [7]]))
    assert run(*job).summary["resumed"] == 2


@pytest.mark.parametrize(
    ("first", "named", "prefix"),
    [
        (["album"], ["album/cats/0.png"], ""),
        (["album"], ["album/cats"], ""),
        (["album"], ["album/cats/*.png"], ""),
        (["album"], ["album/cats", "album/dogs"], ""),
        (["album"], ["list.txt"], ""),
        (["album/0.png", "album/cats", "album/dogs"], ["album/cats"], "album/"),
    ],
)
def test_a_photo_keeps_its_id_however_it_is_named(run, identity, greys, first, named, prefix):
    job = *OUT, "--preprocess=raw"
    names = ["0", "cats/0", "cats/1", "dogs/0"]
    for grey, name in enumerate(names):
        Path("album", name).parent.mkdir(exist_ok=True)
        paint(name, grey)
    Path("album/cats/0.png").write_text("broken")
    Path("list.txt").write_text("album/cats/0.png\n")
    run(identity(1, 1, 1), *first, *job, expect=3)
    paint("cats/0", 1)
    assert run(identity(1, 1, 1), *named, *job, "--retry-failed").summary["rows"] == 4
    assert greys() == {prefix + name: grey for grey, name in enumerate(names)}


def test_a_namesake_in_another_folder_replaces_no_row(run, identity, greys):
    def update(folder, expect=0):
        job = identity(1, 1, 1), folder, "--preprocess=raw", "--update", *OUT
        return run(*job, expect=expect).message

    for folder, name, grey in [("monday", "a", 1), ("tuesday", "a", 2), ("friday", "b", 3)]:
        os.mkdir("album")
        paint(name, grey)
        os.rename("album", folder)
    update("monday")
    assert "'a.png' from another folder" in update("tuesday", expect=2)
    os.rename("monday", "album")
    update("album")
    paint("a", 10)
    update("album")
    update("friday")
    assert greys() == {"a": 10, "b": 3}


def test_a_first_update_needs_no_cache(run, identity, monkeypatch, tmp_path):
    (tmp_path / "no folder").touch()
    monkeypatch.setattr(past_journals, "cache_folder", lambda: tmp_path / "no folder")
    np.save("rows.npy", np.ones((2, 1), np.float32))
    assert run(identity(1), "rows.npy", *OUT, "--update").summary["rows"] == 2
