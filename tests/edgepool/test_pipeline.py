"""`edgepool.Pipeline`, in this process and on a pool."""

import io
import itertools
import pickle
import sys
import types
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import edgepool
from edgepool.options import JobKeywords, JobOptions
from edgepool.scheduler.errors import RowsFailed
from tests.support.cluster import script

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(params=["here", "on a pool"])
def pipeline(request):
    pool = request.getfixturevalue("pair").pool if request.param == "on a pool" else None
    return lambda model, **options: edgepool.Pipeline(model, pool, backends="reference", **options)


@pytest.fixture
def negation(model):
    return model({"x": ("float32", ["n", 3])}, [("Neg", ["x"], "y")])


@pytest.fixture
def lookup(model):
    """Fails a row whose index is above 2."""
    nodes = [("Gather", ["table", "i"], "y")]
    return model({"i": ("int64", ["n"])}, nodes, constants={"table": np.float32([5, 6, 7])})


def test_editors_know_every_option():
    assert typing.get_type_hints(JobKeywords).keys() == JobOptions.declared().keys()


def test_arrays_in_every_form(pipeline, negation):
    negate = pipeline(negation)
    np.save("rows.npy", ROWS)
    forms = ROWS, {"x": ROWS}, list(ROWS), ROWS.tolist(), iter(ROWS), [{"x": row} for row in ROWS]
    for inputs in (*forms, "rows.npy", [Path("rows.npy")]):
        results = negate(inputs)
        np.testing.assert_array_equal(results["y"], -ROWS)
        assert (results.ids, results.failures) == ([0, 1, 2, 3], {})


def test_photos_in_every_form_give_what_their_files_give(pipeline, identity):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 20, 3), np.uint8)
    Image.fromarray(pixels).save("photo.png")
    turned, exif = io.BytesIO(), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(pixels)).save(turned, "PNG", exif=exif)
    see = pipeline(identity(3, 8, 8), preprocess="unit")
    (expected,) = see("photo.png")["y"]
    opaque = np.dstack([pixels, np.full((30, 20), 255, np.uint8)])
    forms = [pixels, opaque, Image.fromarray(pixels), turned.getvalue(), Image.open(turned)]
    for inputs, count in [(forms, 5), (pixels, 1), (np.stack([pixels] * 2), 2), (forms[2], 1)]:
        np.testing.assert_array_equal(see(inputs)["y"], [expected] * count)
    results = see([b"broken", pixels, None, Path("photo.png"), pixels / 255], partial=True)
    assert (results.ids, list(results.failures)) == ([1, 3], [0, 2, 4])


def test_texts_and_pairs(pipeline, cases):
    folder = cases / "files" / "stale_truncation"
    texts = (folder / "texts.txt").read_text().splitlines()
    embed = pipeline(folder / "model.onnx", embed="mean")
    expected = np.load(folder / "expected.npz")["embedding"]
    for inputs in (texts, np.array(texts), iter(texts), {"text": texts}, folder / "texts.txt"):
        np.testing.assert_allclose(embed(inputs)["embedding"], expected, atol=1e-4)
    results = embed([None, texts[0]], partial=True)
    assert (results.ids, list(results.failures)) == ([1], [0])
    paired = embed({"a": texts[:1], "b": texts[:1]})["embedding"]
    np.testing.assert_array_equal(embed([(texts[0], texts[0])])["embedding"], paired)
    with pytest.raises(edgepool.Error, match="in a list"):
        embed("One sentence.")


def test_failed_rows_are_named(pipeline, lookup):
    with pytest.raises(RowsFailed, match="first row 1"):
        pipeline(lookup)([0, 9, 2])
    results = pipeline(lookup)([0, 9, 2], partial=True)
    assert results.to_pandas().to_dict("list") == {"id": [0, 2], "y": [5, 7]}
    assert "outside" in results.failures[1]


def test_the_best_classes_as_a_table(negation):
    Path("labels.txt").write_text("a\nb\nc\n")
    results = edgepool.Pipeline(negation, top_k=1, labels="labels.txt")(ROWS[:2])
    expected = {"id": [0, 1], "index_1": [0, 0], "label_1": ["a", "a"], "score_1": [0, -3]}
    assert results.to_pandas().to_dict("list") == expected


def test_a_stream_needs_no_end_and_reads_only_a_little_ahead(pipeline, lookup):
    read = itertools.count()
    records = list(itertools.islice(pipeline(lookup).stream(i % 4 for i in read), 300))
    assert [record["id"] for record in records] == list(range(300))
    assert [record.get("outputs", {}).get("y") for record in records] == [5, 6, 7, None] * 75
    assert "outside" in records[3]["error"]
    assert next(read) < 20_000


def test_an_odd_row_does_not_end_a_stream(pipeline, negation):
    rows = [None, *ROWS, ROWS[0, :2], *ROWS, object()]
    records = list(pipeline(negation).stream(iter(rows)))
    assert [record["id"] for record in records] == list(range(11))
    assert [record["id"] for record in records if "error" in record] == [0, 5, 10]
    with pytest.raises(edgepool.Error, match="shape"):
        next(pipeline(negation).stream(itertools.repeat(ROWS[0, :2])))


def test_a_table_in_pieces(pipeline, negation):
    frame = pandas.DataFrame(ROWS, columns=list("abc")).assign(key=[9, 7, 5, 3])
    rows = frame.to_dict("records")
    for id_column, ids in ((None, [0, 1, 2]), ("key", [9, 7, 5])):
        negate = pipeline(negation, column="a,b,c", id_column=id_column, limit=3)
        for pieces in (
            [frame[:2], frame[2:]],
            rows,
            [x for _, x in frame.astype(object).iterrows()],
        ):
            records = list(negate.stream(iter(pieces)))
            assert [record["id"] for record in records] == negate(pieces).ids == ids
            np.testing.assert_array_equal([x["outputs"]["y"] for x in records], -ROWS[:3])
    with pytest.raises(edgepool.Error, match="no order"):
        pipeline(negation, drop="key")(rows)


def test_a_series_and_an_index_with_no_name(identity):
    series = pandas.Series([1.5, None, 3], index=list("xyz"))
    results = edgepool.Pipeline(identity(1), id_column="index")(series, partial=True)
    assert (results.ids, results["y"].tolist()) == (["x", "z"], [[1.5], [3]])


def test_kept_columns_of_pandas_own_types(identity):
    months = pandas.period_range("2024", periods=2, freq="M")
    frame = pandas.DataFrame({"x": [1.5, 2], "n": pandas.array([2**60 + 1, None]), "m": months})
    found = edgepool.Pipeline(identity(1), keep="n,m")(frame).to_pandas()
    assert found["n"].equals(frame["n"])
    assert found["m"].tolist() == ["2024-01", "2024-02"]


def test_a_pipeline_and_its_results_are_pickled(negation):
    negate = pickle.loads(pickle.dumps(edgepool.Pipeline(negation, limit=2)))
    results = pickle.loads(pickle.dumps(negate(ROWS)))
    assert (results.ids, results["y"].tolist()) == ([0, 1], (-ROWS[:2]).tolist())


def test_a_call_with_a_wrong_argument(negation):
    with pytest.raises(edgepool.Error, match="True or False"):
        edgepool.Pipeline(negation)(ROWS, "out.npz")
    with pytest.raises(edgepool.Error, match="Give job options to Pipeline"):
        edgepool.Pipeline(negation)(ROWS, top_k=1)
    with pytest.raises(edgepool.Error, match="URL"):
        edgepool.Pool(3)


def test_a_stream_copies_a_buffer_that_is_filled_again(negation):
    def camera():
        frame = np.empty(3, np.float32)
        for frame[:] in range(50):
            yield frame
        raise OSError("unplugged")

    found = []
    with pytest.raises(OSError, match="unplugged"):
        found.extend(x["outputs"]["y"][0] for x in edgepool.Pipeline(negation).stream(camera()))
    assert found == [-i for i in range(50)]


def test_a_file_is_written_and_its_failed_rows_are_retried(pipeline, lookup, lines, capsys):
    look_up = pipeline(lookup)
    assert look_up([0, 9, 2], partial=True, out="out.jsonl").ids == [0, 2]
    with pytest.raises(edgepool.Error, match="exists"):
        look_up([0, 1, 2], out="out.jsonl")
    assert look_up([0, 1, 2], out="out.jsonl", retry_failed=True)["y"].tolist() == [5, 6, 7]
    assert [line["outputs"]["y"] for line in lines("out.jsonl")] == [5, 6, 7]


def test_a_notebook_with_no_widgets_gets_a_bar(negation, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    edgepool.Pipeline(negation)(ROWS, progress=True)
    _, first, *_, last = capsys.readouterr().err.split("\r")
    assert first.startswith("░" * 30 + " 0/4 rows")
    assert last.startswith("█" * 30 + " 4/4 rows")


def test_threads_share_a_pipeline(pipeline, negation):
    negate = pipeline(negation)
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda n: negate(ROWS * n)["y"], range(40)))
    np.testing.assert_array_equal(found, [-ROWS * n for n in range(40)])


def test_a_pool_keeps_the_model_between_calls_and_nothing_after(pair, model):
    path = model({"x": ("float32", ["n", 3])}, [("Abs", ["x"], "y")], name="warm.onnx")
    before = pair.leftovers()
    with edgepool.Pipeline(path, pair.url) as absolute:
        absolute(ROWS)
        held = pair.leftovers()
        for _ in range(5):
            absolute(ROWS)
        assert any(name[0] == "model" and name not in before for name in held)
        assert [job["model"] for job in pair.pool.jobs()].count("warm.onnx") == 1
    assert all(name in before for name in pair.leftovers())


@pytest.mark.parametrize(
    ("arguments", "inputs", "cause"),
    [
        ({"model": 3}, ROWS, "A model is a path"),
        ({"pool": 2}, ROWS, "pool is an edgepool.Pool"),
        ({"top_k": "3"}, ROWS, "whole number"),
        ({"labels": ["a", "b"]}, ROWS, "must be a path"),
        ({"column": 1}, ROWS, "a list of names"),
        ({"topk": 3}, ROWS, "no job option"),
        ({}, 3, "The inputs may be"),
        ({}, None, "The inputs may be"),
        ({}, [object()], "The inputs may be"),
        ({}, [], "no rows"),
        ({}, {1.5, 2.5}, "not set"),
        ({}, io.BytesIO(b"photo"), "not BytesIO"),
        ({}, np.ma.masked_equal(ROWS, 4), "masked"),
    ],
)
def test_a_wrong_argument_is_told_what_is_taken(negation, arguments, inputs, cause):
    with pytest.raises(edgepool.Error, match=cause):
        edgepool.Pipeline(**{"model": negation, **arguments})(inputs)


def test_a_lone_row_that_is_slow_or_fails_comes_back(pair):
    with edgepool.Pipeline(pair.model, pair.pool) as double:
        for rows in (script(1), script(1, seconds=1.2), script(1)):
            np.testing.assert_array_equal(double(rows)["y"], 2 * rows + 1)
    graph = edgepool.Graph()
    graph.output("y", graph.gather(np.float32([5]), graph.input("i", ["n"], "int64")))
    with edgepool.Pipeline(graph, pair.pool) as look_up:
        assert list(look_up([9], partial=True).failures) == [0]
