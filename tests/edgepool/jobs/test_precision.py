"""Jobs below float32: what they choose, report and keep."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import edgepool
from edgepool.cli.display import print_job
from edgepool.jobs.precision import choosing, search
from edgepool.ops.errors import InputError
from edgepool.outputs.sink import FileSink
from tests.support import detectors, media
from tests.support.cluster import EDGEPOOL, command, wait_for
from tests.support.draws import RANDOM
from tests.support.photos import scene

ROWS = RANDOM.standard_normal((120, 3, 16, 16), np.float32)
INT8 = "--precision", "int8"


def weights(*shape):
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(np.prod(shape[1:])))


@pytest.fixture
def network(model):
    """With an `offset`, the second convolution's input varies little about a large value."""

    def network(offset=0):
        nodes = [
            ("Conv", ["x", "a", "offset"], "first"),
            ("Conv", ["first", "b", "undo"], "second"),
            ("Relu", ["second"], "active"),
            ("Conv", ["active", "c"], "third"),
            ("GlobalAveragePool", ["third"], "mean"),
            ("Flatten", ["mean"], "y"),
        ]
        constants = {
            "a": weights(8, 3, 3, 3),
            "b": weights(16, 8, 1, 1),
            "c": weights(32, 16, 3, 3),
        }
        constants["offset"] = np.full(8, offset, np.float32)
        constants["undo"] = -offset * constants["b"].sum(axis=(1, 2, 3))
        return model({"x": ("float32", ["n", 3, 16, 16])}, nodes, constants=constants)

    return network


@pytest.fixture
def any_speed(monkeypatch, tmp_path):
    """Leaves the choice to the answers alone, since no test may depend on a timing."""
    monkeypatch.setattr(search, "_LEAST_SPEED_UP", 0)
    monkeypatch.setattr(search, "_LEAST_LOSS", 2)
    monkeypatch.setattr(choosing, "_CODE", str(tmp_path))


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def album(numbers, folder="album"):
    os.makedirs(folder, exist_ok=True)
    for number in numbers:
        Image.fromarray(np.asarray(scene(16, 16, number))).save(f"{folder}/{number:03}.png")
    return folder


def test_int8_reports_its_agreement_and_gives_the_same_rows_in_any_batch(network, run):
    np.save("rows.npy", ROWS)
    outcome = run(path := network(), "rows.npy", *INT8, "-o", "a.npz")
    run(path, "rows.npy", *INT8, "-o", "b.npz", "--batch-size=7", backends="neon")
    report, found = outcome.summary["precision"], np.load("a.npz")["y"]
    assert (report["chosen"], report["int8_products"]) == ("int8", 3)
    assert (report["calibration_rows"], report["rows"]) == (64, 32)
    assert f"{report['agreement']:.4f}" in outcome.message
    actual = error(found, edgepool.Session(path).map({"x": ROWS})["y"])
    assert 0 < actual < 0.02
    assert 1 - report["agreement"] == pytest.approx(actual, rel=0.3)
    np.testing.assert_allclose(np.load("b.npz")["y"], found, atol=1e-3)


def test_the_next_run_measures_nothing(network, monkeypatch):
    first = edgepool.Pipeline(path := network(), precision="int8")(ROWS)
    monkeypatch.setattr(choosing, "Search", None)
    monkeypatch.setattr(choosing, "narrowed_graph", None)
    again = edgepool.Pipeline(path, precision="int8")(ROWS)
    assert again.precision == first.precision
    np.testing.assert_array_equal(again["y"], first["y"])


def test_auto_leaves_a_sensitive_layer_in_float(network, any_speed):
    exact = edgepool.Session(path := network(offset=300)).map({"x": ROWS})["y"]
    plain = edgepool.Pipeline(path, precision="int8")(ROWS)
    assert error(plain["y"], exact) > 0.03
    assert plain.precision.is_kept is False
    chosen = edgepool.Pipeline(path, precision="auto", calibrate=ROWS[:96])(ROWS)
    assert 0 < chosen.precision.int8_products < 3
    assert error(chosen["y"], exact) < 0.02


def test_auto_computes_rows_unlike_the_sample_in_float32(network, any_speed, fast_backend):
    rows = ROWS[96:].copy()
    rows[1] *= 10
    rows[2, 1, 7, 7], rows[3, 0, 0, 0] = 500, np.nan
    rows[4] /= 1000
    rows[5] = np.abs(rows[5]).clip(2, 3)  # Only the later layers leave their ranges.
    exact = edgepool.Session(path := network()).map({"x": rows})["y"]
    auto = edgepool.Pipeline(path, precision="auto", calibrate=ROWS[:96], backends=fast_backend)
    found = auto(rows)
    assert found.precision.int8_products
    np.testing.assert_allclose(found["y"][1:6], exact[1:6], rtol=1e-4, atol=1e-5)
    assert all(1e-4 < error(found["y"][row], exact[row]) < 0.04 for row in (0, *range(6, 24)))
    np.testing.assert_allclose(auto(rows[:1])["y"], found["y"][:1], atol=1e-6)


@pytest.mark.parametrize("sides", [["n"], [], ["n", 2]])
def test_a_spike_in_a_table_does_not_drown_the_other_columns(model, any_speed, sides):
    first = weights(24, 40)
    first[5] = 0
    path = model(
        {"x": ("float32", [*sides, 24])}, [("MatMul", ["x", "w"], "y")], constants={"w": first}
    )
    rows = RANDOM.standard_normal((120, *sides[1:], 24), np.float32)
    rows[100:110, ..., 5] = -9999
    found = edgepool.Pipeline(path, precision="auto", calibrate=rows[:96])(rows)
    exact = edgepool.Pipeline(path)(rows)["y"]
    assert error(found["y"][100:110], exact[100:110]) < 1e-5 < error(found["y"], exact) < 0.02


def test_auto_is_right_on_bright_photos_after_a_dark_sample(network, any_speed):
    bright = [np.asarray(scene(16, 16, number)) for number in range(100)]
    options = {"preprocess": "unit", "precision": "auto"}
    auto = edgepool.Pipeline(network(), calibrate=[x // 4 for x in bright], **options)
    found, exact = auto(bright), edgepool.Pipeline(network(), preprocess="unit")(bright)
    assert found.precision.int8_products
    assert error(found["y"], exact["y"]) < 1e-4


def test_the_floor_of_an_activation_is_not_taken_for_clipping(model, any_speed):
    nodes = [("Conv", ["x", "a"], "c"), ("HardSwish", ["c"], "h"), ("Conv", ["h", "b"], "y")]
    first = np.eye(3, dtype=np.float32)[[0] * 7 + [1]].reshape(8, 3, 1, 1)
    constants = {"a": first, "b": weights(8, 8, 1, 1)}
    path = model({"x": ("float32", ["n", 3, 16, 16])}, nodes, constants=constants)
    rows = ROWS.clip(-2, 2)
    rows[:, :2, 0, 0], rows[:, 1] = 4, rows[:, 1].clip(0)
    rows[:, 1, 0, 1] = -3.5
    rows[96:, 1, 8:] = -1.5  # The last channel meets the floor only in these rows.
    session = edgepool.Session(path, precision="auto", calibration={"x": rows[:96]})
    given = {"x": rows[96:]}
    assert 1e-4 < error(session.map(given)["y"], edgepool.Session(path).map(given)["y"]) < 0.03


def test_a_job_that_is_small_beside_its_weights_is_not_measured(model, any_speed, monkeypatch):
    monkeypatch.setattr(choosing, "_FIXED_COST", 0)
    nodes, constants = [("MatMul", ["x", "w"], "y")], {"w": weights(24, 40)}
    path = model({"x": ("float32", ["n", 24])}, nodes, constants=constants)
    rows = np.random.default_rng(0).standard_normal((20_000, 24), np.float32)
    auto = edgepool.Pipeline(path, precision="auto")
    assert "too small" in auto(rows[:1000]).precision.note
    assert auto(rows).precision.chosen == "int8"


def test_auto_runs_a_small_job_in_float32_and_says_so(network, run):
    np.save("rows.npy", ROWS[:20])
    outcome = run(path := network(), "rows.npy", "--precision=auto", "-o", "auto.npz")
    assert outcome.summary["precision"]["chosen"] == "float32"
    assert "too small" in outcome.message
    assert "precision" not in run(path, "rows.npy", "-o", "plain.npz").summary
    np.testing.assert_array_equal(np.load("auto.npz")["y"], np.load("plain.npz")["y"])


def test_bad_rows_neither_spoil_the_scales_nor_look_good(network):
    rows = ROWS[:60].copy()
    rows[3, 0, 0, 0], rows[10, 1, 5, 5], rows[20] = np.nan, np.inf, rows[20] * 1e6
    found = edgepool.Pipeline(path := network(), precision="int8")(rows)["y"]
    assert np.flatnonzero(np.isnan(found).any(axis=1)).tolist() == [3, 10]
    assert error(found[21:], edgepool.Session(path).map({"x": rows[21:]})["y"]) < 0.02


def test_an_update_keeps_the_scales_without_the_cache(network, run, lines, monkeypatch, tmp_path):
    job = network(), album(range(6)), *INT8, "--preprocess=unit", "--update", "-o", "out.jsonl"
    first = run(*job).summary
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path / "empty"))
    album(range(6, 40))
    Path("album/broken.png").write_text("broken")
    shutil.copy("album/002.png", "album/copy.png")
    second = run(*job, expect=3).summary
    assert (second["resumed"], second["precision"]) == (6, first["precision"])
    outputs = {record["id"]: record["outputs"] for record in lines("out.jsonl")}
    assert outputs["copy.png"] == outputs["002.png"]
    assert run(*job[:-3], "-o", "fresh.jsonl", expect=3).summary["precision"]["rows"] == 13
    assert "have changed" in run(*job[:2], *job[4:], expect=2).message


def test_calibrate_names_the_rows_whatever_the_job_has(network, run, lines, refusal):
    job = network(), "--preprocess=unit", *INT8, "--calibrate", album(range(12), "sample")
    assert run(*job, album([50]), "-o", "one.jsonl").summary["precision"]["calibration_rows"] == 8
    run(*job, album(range(50, 60)), "--limit=3", "-o", "many.jsonl")
    assert lines("one.jsonl")[0] == lines("many.jsonl")[0]
    assert "--calibrate" in refusal(*job[:-1], "missing", "album")
    Path("broken.png").write_text("broken")
    assert "No row of --calibrate" in refusal(*job[:-1], "broken.png", "album")
    assert "needs --precision" in refusal(job[0], "album", *job[-2:])


def test_an_update_refuses_another_calibrate(network, run):
    job = network(), album([50]), "--preprocess=unit", *INT8, "--update", "-o", "out.jsonl"
    first = run(*job, "--calibrate", album(range(6), "sample")).summary["precision"]
    assert run(*job, "--calibrate", album([7], "sample") + "/").summary["precision"] == first
    assert "have changed" in run(*job, "--calibrate", album([8], "other"), expect=2).message


def test_an_output_that_began_too_small_is_measured_once_it_has_grown(
    network, run, any_speed, monkeypatch
):
    monkeypatch.setattr(choosing, "_FIXED_COST", 0)
    monkeypatch.setattr(choosing, "_COST_A_WEIGHT_BYTE", 0)
    job = network(), album(range(3)), "--preprocess=unit", "--precision=auto", "--update"
    assert "too small" in run(*job, "-o", "out.jsonl").message
    album(range(3, 100))
    summary = run(*job, "-o", "out.jsonl").summary
    assert (summary["resumed"], summary["precision"]["chosen"]) == (3, "int8")


def test_a_stream_is_read_once_and_all_its_rows_share_the_scales(network):
    pipeline = edgepool.Pipeline(network(), precision="int8")
    records = list(pipeline.stream(iter(ROWS)))
    whole = pipeline(ROWS)
    assert whole.precision.calibration_rows == 64
    np.testing.assert_array_equal(np.float32([x["outputs"]["y"] for x in records]), whole["y"])


def test_a_stream_is_measured_on_the_rows_that_can_be_opened(network):
    paths = [f"{album(range(30))}/{number:03}.png" for number in (0, 99, *range(1, 30))]
    pipeline = edgepool.Pipeline(network(), precision="int8", preprocess="unit")
    assert ["error" in x for x in pipeline.stream(iter(paths))] == [False, True] + [False] * 29
    assert pipeline(paths[:1]).precision.calibration_rows == 20


def test_a_resumed_run_keeps_the_scales(network, monkeypatch, tmp_path):
    def pipeline():
        return edgepool.Pipeline(network(), precision="int8", batch_size=50, backends="reference")

    def keep_once(sink, batch):
        monkeypatch.setattr(FileSink, "keep", None)
        return keep(sink, batch)

    whole, keep = pipeline()(ROWS), FileSink.keep
    monkeypatch.setattr(FileSink, "keep", keep_once)
    with pytest.raises(TypeError):
        pipeline()(ROWS, out="out.npz")
    monkeypatch.setattr(FileSink, "keep", keep)
    monkeypatch.setattr(choosing, "Search", None)
    monkeypatch.setenv("EDGEPOOL_CACHE", str(tmp_path / "empty"))
    np.testing.assert_array_equal(pipeline()(ROWS, out="out.npz")["y"], whole["y"])


def test_a_video_is_measured_on_its_frames(network, run):
    media.write_video("clip.mp4")
    summary = run(network(), "clip.mp4", *INT8, "--preprocess=unit", "-o", "out.jsonl").summary
    assert summary["precision"]["calibration_rows"] >= 30
    assert summary["precision"]["agreement"] > 0.97


def test_a_second_model_is_measured_on_the_crops(network, model, run):
    output = detectors.dense_rows(detectors.CELLS).T
    detector = detectors.write_detector(model, {"output0": output})
    detectors.photo().save("photo.png")
    second = f"{network()} --preprocess unit --top-k 1 --precision int8"
    summary = run(detector, "photo.png", "--detect", "--then", second, "-o", "out.jsonl").summary
    assert "precision" not in summary
    report = summary["then_precision"]
    assert (report["measure"], report["calibration_rows"], report["rows"]) == ("top classes", 2, 1)
    found = edgepool.Pipeline(detector, detect=True, then=second, backends="reference")("photo.png")
    assert vars(found.then_precision) == report


def test_a_token_does_not_depend_on_its_batch_or_padding(model):
    nodes = [("MatMul", ["x", "w"], "wide"), ("Relu", ["wide"], "r"), ("MatMul", ["r", "v"], "y")]
    constants = {"w": weights(24, 40), "v": weights(40, 8)}
    path = model({"x": ("float32", ["n", "tokens", 24])}, nodes, constants=constants)
    tokens = RANDOM.standard_normal((4, 9, 24), np.float32)
    tokens[:, 5:] *= 1000
    session = edgepool.Session(path, precision="int8")
    alone = session.run({"x": tokens[:1, :5]})["y"]
    np.testing.assert_array_equal(session.run({"x": tokens})["y"][:1, :5], alone)
    assert 0 < error(alone, edgepool.Session(path).run({"x": tokens[:1, :5]})["y"]) < 0.03


def test_one_row_sets_the_scales_and_claims_no_agreement(network):
    pipeline = edgepool.Pipeline(network(), precision="int8")
    report = pipeline(ROWS[:1]).precision
    assert (report.chosen, report.agreement) == ("int8", None)
    assert pipeline(ROWS[:30]).precision.calibration_rows == 20
    assert pipeline(ROWS).precision.calibration_rows == 20


def test_a_session_needs_rows_for_convolutions(network):
    with pytest.raises(InputError, match="calibration="):
        edgepool.Session(path := network(), precision="int8")
    session = edgepool.Session(path, precision="int8", calibration={"x": ROWS[:30]})
    given = {"x": ROWS[30:]}
    assert 0 < error(session.run(given)["y"], edgepool.Session(path).run(given)["y"]) < 0.02
    assert session.precision.rows == 10


def test_a_session_watches_each_row_of_a_batch(network, any_speed):
    session = edgepool.Session(path := network(), precision="auto", calibration={"x": ROWS[:96]})
    rows, exact = ROWS[96:].copy(), edgepool.Session(path)
    assert error(session.run({"x": rows})["y"], exact.run({"x": rows})["y"]) > 1e-4
    rows[7] /= 1000
    assert error(session.run({"x": rows})["y"], exact.run({"x": rows})["y"]) < 1e-5


def test_rows_are_watched_at_other_sizes_than_the_samples(model, any_speed):
    nodes = [("Conv", ["x", "a"], "c"), ("Relu", ["c"], "r"), ("Conv", ["r", "b"], "y")]
    constants = {"a": weights(8, 3, 1, 1), "b": weights(8, 8, 1, 1)}
    path = model({"x": ("float32", ["n", 3, "height", "width"])}, nodes, constants=constants)
    session = edgepool.Session(path, precision="auto", calibration={"x": ROWS[:96] + 1})
    exact = edgepool.Session(path)
    for sides in (5, 9), (40, 40), (41, 50), (1, 300), (64, 90), (100, 70):
        usual = np.resize(ROWS[96:] + 1, (1, 3, *sides))
        errors = [error(*(x.run({"x": usual * n})["y"] for x in (session, exact))) for n in (1, 9)]
        assert errors[1] < 1e-5 < errors[0] < 0.03, sides


def test_plan_and_bench_show_precisions(network):
    workloads = json.loads(command("plan", path := network(), *INT8, "--json").stdout)["workloads"]
    by_kind = {workload["kind"]: workload["precision"] for workload in workloads}
    assert (by_kind["QuantisedConvolution"], by_kind["GlobalPooling"]) == ("int8", "float32")
    workloads = json.loads(command("plan", path, "--precision=float16", "--json").stdout)[
        "workloads"
    ]
    assert {x["precision"] for x in workloads if x["kind"] == "Convolution"} == {"float16"}
    timed = json.loads(command("bench", path, *INT8, "--seconds=0", "--json").stdout)
    assert list(timed["precisions"]) == ["float32", "int8"]
    assert "IntegerConvolution" in {workload["kind"] for workload in timed["workloads"]}


@pytest.mark.cluster
def test_a_pool_gives_the_rows_and_the_report_of_one_process(network, capsys):
    here = edgepool.Pipeline(path := network(), precision="int8")(ROWS)
    with edgepool.Pool.local(2, "neon") as pool:
        job = pool.submit(path, {"x": ROWS}, precision="int8", batch_size=8)
        print_job(job.status())
        there, shown = job.result(120), capsys.readouterr().out
    assert there.precision == here.precision
    assert f"Precision: {here.precision}" in shown
    np.testing.assert_array_equal(there["y"], here["y"])


@pytest.mark.cluster
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The client must lack float16.")
def test_a_precision_is_chosen_for_boards_that_are_unlike_the_client(network, cluster, any_speed):
    exact = edgepool.Pipeline(path := network(), precision="float16")(ROWS)
    assert exact.precision.chosen == "float32"
    worker = [*EDGEPOOL, "worker", "--name=board", "--backends=neon", "--threads=1"]
    cluster.start(worker, "board", {"EDGEPOOL_ISA": "avx2-fp16"})
    (board,) = wait_for(cluster.pool.workers, 600)
    assert set(board["slots"][0]["speed_ups"]["neon"]) == {"int8", "float16"}
    found = cluster.pool.run(path, {"x": ROWS}, precision="float16")
    actual = error(found["y"], exact["y"])
    assert (found.precision.chosen, 0 < actual < 0.01) == ("float16", True)
    assert 1 - found.precision.agreement == pytest.approx(actual, rel=0.3)

    path = network(offset=3000)
    exact, plain = (
        cluster.pool.run(path, {"x": ROWS}, precision=name)["y"] for name in ("float32", "float16")
    )
    assert error(plain, exact) > 0.03
    found = cluster.pool.run(path, {"x": ROWS}, precision="auto", calibrate=ROWS[:96])
    assert found.precision.is_kept
    assert 0 < error(found["y"], exact) < 0.02


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It names an x86 instruction set.")
@pytest.mark.slow
def test_auto_keeps_a_sensitive_layer_out_of_float16(network):
    script = f"""
import numpy as np, edgepool
from edgepool.jobs.precision import search
search._LEAST_SPEED_UP, search.Search._int8_mix = 0, lambda *_: None
rows = {{"x": np.load("rows.npy")}}
session = edgepool.Session({str(network(offset=3000))!r}, "neon", None, "auto", rows)
np.save("found.npy", session.map(rows)["y"])
print(session.precision)
"""
    np.save("rows.npy", ROWS)
    environment = {**os.environ, "EDGEPOOL_ISA": "avx2-fp16"}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert re.match("float16, with [12] of 3 products in float32", said)
    exact = edgepool.Session(network(offset=3000)).map({"x": ROWS})["y"]
    assert 0 < error(np.load("found.npy"), exact) < 0.02
