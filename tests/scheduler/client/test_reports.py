"""What `status`, `jobs` and `workers` say of a real pool."""

import json

import onnx
import pytest
from PIL import Image

from tests.support.cluster import script, wait_for
from tests.support.scripted_worker import RAISE


def test_failed_rows_are_named_with_their_reasons(pair, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        mean (float[n, 3, 8, 8] x) => (float[n, 3, 1, 1] y) { y = GlobalAveragePool(x) }"""
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "mean.onnx")
    (photos := tmp_path / "photos").mkdir()
    for number in range(300):
        Image.new("RGB", (40, 40)).save(photos / f"{number:03}.jpg")
    whole = (photos / "000.jpg").read_bytes()
    broken = {"001.jpg": b"", "002.jpg": b"<html>", "299.jpg": whole[:200]}
    for name, content in broken.items():
        (photos / name).write_bytes(content)
    arguments = model, photos, "--preprocess", "imagenet", "--json"
    submitted = json.loads(pair.command("submit", *arguments).stdout)["job"]
    pair.command("results", submitted, "-o", tmp_path / "submitted.npz", code=3)
    ran = json.loads(pair.command("run", *arguments, "-o", tmp_path / "ran.npz", code=3).stdout)
    errors = (tmp_path / "ran.npz.errors.jsonl").read_text().splitlines()
    wanted = [{"id": x["id"], "reason": x["error"]} for x in map(json.loads, errors)]
    assert [failure["id"] for failure in wanted] == list(broken)
    for job in (submitted, ran["job"]):
        assert pair.pool.status(job)["failures"] == wanted
    assert f"299.jpg: {wanted[2]['reason']}" in pair.command("status", submitted).stdout


def test_a_job_whose_rows_all_failed_is_not_shown_as_done(pair):
    job = pair.submit(script(1, faults={0: RAISE}))
    assert list(job.failures) == [0]
    assert (job.status()["state"], job.status()["phase"]) == ("done", "failed")
    assert job.status()["failures"][0]["id"] == 0


def test_a_required_tag_follows_the_rule_for_a_workers(pair):
    refusal = pair.command("submit", pair.model, "x.npy", "--require", "\udcff", "--wait", code=2)
    assert "printable characters" in refusal.stderr


def test_the_job_at_work_comes_first_and_time_left_follows_its_recent_rate(cluster):
    worker = cluster.worker("w")
    queued = cluster.submit(script(4), require="absent", wait=True)
    job = cluster.submit(script(2000, seconds=0.1), batch_size=4, priority=1)
    behind = cluster.submit(script(4))
    wait_for(lambda: job.status()["rows"] >= 16)
    listed = [line.split()[:2] for line in cluster.command("jobs").stdout.splitlines()[1:]]
    assert listed == [[job.id, "running"], [queued.id, "waiting"], [behind.id, "queued"]]
    worker.terminate()
    worker.wait(30)
    paused = job.status()
    assert (paused["phase"], paused["rate"], paused["seconds_left"]) == ("waiting", 0, None)
    cluster.worker("quick", env={"SLOWNESS": "0.5"})
    wait_for(lambda: job.status()["rows"] >= paused["rows"] + 40)
    status, (worker,) = job.status(), cluster.pool.workers()
    assert status["rows"] / status["seconds"] < status["rate"] <= 20
    assert status["seconds_left"] == pytest.approx((2000 - status["rows"]) / status["rate"], abs=1)
    assert max(worker["shares"], key=worker["shares"].get) == "computing"
