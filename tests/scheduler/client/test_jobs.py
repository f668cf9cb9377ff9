"""Submitting, following and collecting jobs on a healthy pool."""

import json
import socket

import numpy as np
import pytest

import edgepool
from edgepool.scheduler.errors import JobFailed, JobGone, NoWorker
from tests.support.cluster import command, script, wait_for


@pytest.fixture(autouse=True)
def leaves_nothing(pair):
    yield
    assert pair.leftovers() == []


@pytest.mark.parametrize(("split", "stages"), [("auto", 1), ("workload", 2)])
def test_every_row_comes_back_in_order(pair, split, stages):
    rows = script(100, seconds=0.002)
    job = pair.submit(rows, split=split, batch_size=7)
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)
    status = job.status()
    assert (status["state"], status["rows"], status["tasks"]) == ("done", 100, 15 * stages)
    assert {name: w["backends"] for name, w in status["workers"].items()} == {
        "a": ["reference"],
        "b": ["reference"],
    }


def test_a_stream_gives_each_row_once(pair):
    rows = script(50)
    batches = list(pair.submit(rows, batch_size=8).stream())
    assert sorted(row for batch in batches for row in batch.rows) == list(range(50))
    for batch in batches:
        np.testing.assert_array_equal(batch.columns["y"], 2 * rows[batch.rows] + 1)


def test_tensors_of_many_pieces_pass_between_stages(pair):
    rows = script(3, width=700_001)
    found = pair.pool.run(pair.model, {"script": rows}, split="workload", batch_size=2)
    np.testing.assert_array_equal(found["y"], 2 * rows + 1)


def test_commands_follow_a_job_with_no_client_left(pair, tmp_path):
    rows = script(40, seconds=0.01)
    np.save(tmp_path / "rows.npy", rows)
    job = pair.command("submit", pair.model, tmp_path / "rows.npy").stdout.strip()
    status = json.loads(pair.command("status", job, "--watch", "--json").stdout)
    assert (status["state"], status["rows"], status["failed"]) == ("done", 40, 0)
    assert 6.9 * 86400 < status["expires_in"] <= 7 * 86400
    assert "kept for" in pair.command("status", job).stdout
    assert job in pair.command("jobs").stdout
    pair.command("results", job, "-o", tmp_path / "missing" / "out.npz", code=2)
    pair.command("results", job, "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], 2 * rows + 1)
    assert "collected" in pair.command("results", job, "-o", tmp_path / "b.npz", code=2).stderr


def test_another_client_collects_by_id(pair):
    rows = script(5)
    id = pair.submit(rows).id
    with edgepool.Pool(pair.url) as other:
        np.testing.assert_array_equal(other.job(id).result()["y"], 2 * rows + 1)
        with pytest.raises(JobGone, match="gone"):
            other.job("0123456789ab")


def test_cancel_stops_a_job_and_frees_its_tensors(pair):
    job = pair.submit(script(400, seconds=0.05), batch_size=1)
    wait_for(lambda: job.status()["rows"])
    status = json.loads(pair.command("cancel", job.id, "--json").stdout)
    assert status["state"] == "cancelled"
    with pytest.raises(JobFailed, match="cancelled"):
        job.result()
    wait_for(lambda: all(worker["state"] == "idle" for worker in pair.pool.workers()))
    assert job.status()["rows"] == status["rows"] < 400


def test_waiting_for_a_result_can_time_out_and_go_on(pair):
    rows = script(1, seconds=1.5)
    job = pair.submit(rows)
    with pytest.raises(TimeoutError):
        job.result(timeout=0)
    np.testing.assert_array_equal(job.result()["y"], 2 * rows + 1)


def test_a_required_tag_keeps_a_job_on_its_workers(pair):
    job = pair.submit(script(20, seconds=0.005), require="camera", batch_size=2)
    job.result()
    assert list(job.status()["workers"]) == ["b"]


@pytest.mark.parametrize(
    ("options", "missing"), [({"require": "npu"}, "tag npu"), ({"backends": "opencl"}, "opencl")]
)
def test_a_job_that_no_worker_can_run_is_refused(pair, options, missing):
    with pytest.raises(NoWorker, match=f"{missing}.*--wait"):
        pair.submit(script(1), **options)


def test_commands_refuse_with_a_cause_and_a_mend(pair, tmp_path):
    np.save(tmp_path / "rows.npy", script(2))
    run = ["run", pair.model, tmp_path / "rows.npy", "-o", tmp_path / "out.npz"]
    assert "--backends neon" in pair.command(*run, "--backends", "neon", code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
    for arguments in (run, ["worker"]):
        message = command(*arguments, "--pool", url, code=2).stderr
        assert "Cannot reach" in message
        assert "edgepool broker" in message
        assert "hunter2" not in message
    assert "EDGEPOOL_URL" in command("jobs", code=2).stderr
    assert "a, b" in pair.command("drain", "c", code=2).stderr


def test_a_higher_priority_goes_first(pair):
    low = pair.submit(script(1000, seconds=0.03), batch_size=1)
    high = pair.submit(script(1000, seconds=0.03), batch_size=1, priority=1)
    before, begun = low.status()["rows"], high.status()["rows"]
    wait_for(lambda: high.status()["rows"] >= begun + 30)
    assert low.status()["rows"] - before <= 2
    low.cancel()
    high.cancel()


def test_equal_jobs_share_the_pool(pair):
    first = pair.submit(script(300, seconds=0.03), batch_size=1)
    second = pair.submit(script(300, seconds=0.03), batch_size=1)
    start = first.status()["rows"] - second.status()["rows"]
    wait_for(lambda: second.status()["rows"] >= 30)
    assert abs(first.status()["rows"] - second.status()["rows"] - start) <= 8
    first.cancel()
    second.cancel()


def test_a_trace_has_tasks_transfers_and_workloads_of_each_worker(pair, tmp_path):
    path = tmp_path / "trace.json"
    inputs = {"script": script(24, seconds=0.01)}
    for run in (pair.pool.run, lambda *given, **kw: pair.pool.submit(*given, **kw).result()):
        run(pair.model, inputs, batch_size=2, trace=path)
        events = json.loads(path.read_text())["traceEvents"]
        assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == {"a", "b"}
        tasks = [event for event in events if event.get("cat") == "task"]
        assert len(tasks) >= 12
        for category in ("transfer", "workload"):
            inner = [event for event in events if event.get("cat") == category]
            assert len(inner) >= 12
            assert all(any(_holds(task, event) for task in tasks) for event in inner)


def _holds(task, event):
    return task["tid"] == event["tid"] and 0 <= event["ts"] - task["ts"] <= task["dur"]


def test_workers_lists_what_each_found_out(pair):
    a, b = json.loads(pair.command("workers", "--json").stdout)
    assert (a["name"], a["backends"], a["tags"], b["tags"]) == ("a", ["reference"], [], ["camera"])
    assert a["cores"] >= 1
    assert 0 < a["memory"] < a["total_memory"]
    assert "camera" in pair.command("workers").stdout


def test_only_whole_numbers_reach_the_ledger(pair):
    for priority in ("high", 1.5):
        with pytest.raises(edgepool.Error, match="whole number"):
            pair.submit(script(1), priority=priority)
    job = pair.submit(script(3), priority=np.int64(1), limit=np.int64(2))
    np.testing.assert_array_equal(job.result()["y"], 2 * script(2) + 1)


def test_an_id_that_is_not_text_is_an_unknown_job(pair):
    assert "never there" in pair.command("status", "\udcff", code=2).stderr


@pytest.mark.parametrize("read_first", ["failures", "stream"])
def test_failures_are_known_before_and_after_a_stream(pair, read_first):
    graph = edgepool.Graph()
    graph.output("y", graph.gather(np.float32([5, 6]), graph.input("i", ["n"], "int64")))
    job = pair.pool.submit(graph, {"i": np.array([1, 9, 0])}, batch_size=1)
    if read_first == "failures":
        assert list(job.failures) == [1]
    assert sorted(y for batch in job.stream() for y in batch.columns.get("y", ())) == [5, 6]
    assert "outside" in job.failures[1]


def test_results_say_which_rows_they_hold(pair):
    graph = edgepool.Graph()
    graph.output("y", graph.gather(np.float32([5, 6]), graph.input("i", ["n"], "int64")))
    results = pair.pool.run(graph, {"i": np.array([1, 9, 0])}, partial=True)
    assert (results["y"].tolist(), results.ids, list(results.failures)) == ([6, 5], [0, 2], [1])
