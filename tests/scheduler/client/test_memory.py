"""Workers with a small budget: pipelines, eviction and the cache of models. A small broker."""

import json
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edgepool
from edgepool.ops.errors import Refused
from tests.support.cluster import Cluster, kernel_processes, wait_for
from tests.support.network import Network, run

WIDTH = 512


def residual_model(path, layers, seed=0):
    """1 MB of weights a layer, and a skip connection from the input to the end."""
    random = np.random.default_rng(seed)
    body = "".join(f"h{n + 1} = MatMul(h{n}, w{n})\n" for n in range(layers))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        residual (float[rows, {WIDTH}] h0) => (float[rows, {WIDTH}] y) {{
            {body} y = Add(h{layers}, h0)
        }}"""
    )
    for n in range(layers):
        weights = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{n}"))
    onnx.save(model, path)
    return path


def check(cluster, model):
    inputs = {"h0": np.random.default_rng(1).standard_normal((24, WIDTH), np.float32)}
    job = cluster.pool.submit(model, inputs, batch_size=4)
    wanted = edgepool.Session(model, backends="reference").map(inputs)["y"]
    np.testing.assert_allclose(job.result()["y"], wanted, rtol=1e-4, atol=1e-4)
    return job.status()


def test_a_model_too_large_for_one_worker_is_pipelined(cluster, tmp_path):
    model = residual_model(tmp_path / "large.onnx", layers=4)
    for name in "ab":
        cluster.worker(name, "--memory", "2.5M", env={"EDGEPOOL_CACHE": str(tmp_path / name)})
    plan = json.loads(cluster.command("plan", model, "--json").stdout)
    holders = [[slot["worker"] for slot in stage["slots"]] for stage in plan["stages"]]
    assert sorted(holders) == [["a"], ["b"]]
    assert "would not fit" in cluster.command("plan", model).stdout
    assert [worker["tasks"] for worker in check(cluster, model)["workers"].values()] == [6, 6]
    for name in "ab":
        assert (cluster.log(name).count("fetched"), cluster.log(name).count("evicted")) == (1, 0)
    cluster.pool.drain("b")
    wait_for(lambda: cluster.names() == ["a"])
    assert check(cluster, model)["tasks"] == 12


def test_a_quick_stage_does_not_run_far_ahead_of_a_stalled_one(cluster, tmp_path):
    model = residual_model(tmp_path / "large.onnx", layers=4)
    workers = dict(zip("ab", cluster.workers("a", "b", options=["--memory", "2.5M"]), strict=True))
    plan = json.loads(cluster.command("plan", model, "--json").stdout)
    (stalled,) = kernel_processes(workers[plan["stages"][1]["slots"][0]["worker"]])
    stalled.suspend()
    job = cluster.pool.submit(model, {"h0": np.ones((50, WIDTH), np.float32)}, batch_size=1)
    wait_for(lambda: job.status()["tasks"] >= 3)
    time.sleep(2)
    first, second = (stage["queued"] for stage in job.status()["stages"])
    assert (first + second, first > 35) == (50, True)
    stalled.resume()
    assert len(job.result()["y"]) == 50


def test_the_least_recently_used_model_goes_and_each_is_fetched_once(cluster, tmp_path):
    cluster.worker("w", "--memory", "2.5M", env={"EDGEPOOL_CACHE": str(tmp_path / "cache")})
    a, b, c = (residual_model(tmp_path / f"{seed}.onnx", 1, seed) for seed in range(3))

    def hashes(event):
        lines = cluster.log("w").splitlines()
        return [line.split(" model ")[1][:12] for line in lines if event in line]

    for model in (a, b, a, c, b):
        check(cluster, model)
    fetched = hashes("fetched")
    assert len(fetched) == 3
    assert hashes("evicted") == [fetched[1], fetched[0]]

    for cached in (tmp_path / "cache").glob("mapped-models/*/graph"):
        with cached.open("r+b") as file:
            file.write(b"damage")
    check(cluster, a)
    assert hashes("fetched") == [*fetched, fetched[0]]


def test_workers_of_one_board_map_the_same_packed_weights(cluster, tmp_path):
    model, mapped = residual_model(tmp_path / "model.onnx", layers=3), []
    for name in "ab":
        worker = cluster.worker(name, "--tag", name, backends="neon")
        cluster.pool.run(model, {"h0": np.ones((2, WIDTH), np.float32)}, require=name)
        (process,) = kernel_processes(worker)
        files = [m for m in process.memory_maps() if "mapped-models" in m.path]
        assert sum(m.rss for m in files) < 1.5 * 3 * 2**20
        mapped.append({m.path for m in files})
    assert mapped[0] == mapped[1]
    assert len(mapped[0]) == 1 + 3
    assert "fetched" not in cluster.log("b")


def test_packed_weights_keep_to_the_budget(cluster, tmp_path):
    """Packed for Winograd, these 18 MB of weights would take several times that."""
    graph, random = edgepool.Graph(), np.random.default_rng(0)
    x = graph.input("x", (1, 256, 14, 14))
    for _ in range(8):
        x = graph.convolution(
            x, random.standard_normal((256, 256, 3, 3), np.float32) / 48, padding=1
        )
    graph.output("y", x)
    inputs = {"x": random.standard_normal((16, 256, 14, 14), np.float32)}
    results, packed = [], {}
    for budget in (24, 60, 1000):
        worker = cluster.worker(
            f"w{budget}", "--memory", f"{budget}M", "--tag", budget, backends="neon"
        )
        for size in (16, 1):  # Each size of batch may bring another form of the weights.
            results.append(
                cluster.pool.run(graph, inputs, require=str(budget), batch_size=size)["y"]
            )
        (process,) = kernel_processes(worker)
        files = [m for m in process.memory_maps() if "mapped-models" in m.path]
        packed[budget] = sum(m.rss for m in files) / 2**20
        cluster.kill(worker)
    np.testing.assert_allclose(results, results[:1] * len(results), atol=1e-3)
    assert 18 <= packed[24] < 1.2 * 24
    assert 0.8 * 60 < packed[60] < 1.2 * 60 < packed[1000]


def test_a_model_that_takes_longer_than_the_time_limit_to_come_is_no_hang(tmp_path):
    model = residual_model(tmp_path / "large.onnx", layers=16)
    with Network(["far"]) as network, network.cluster(tmp_path) as cluster:
        own = {"env": {"EDGEPOOL_CACHE": str(tmp_path / "cache")}, "prefix": network.inside("far")}
        cluster.worker("far", "--task-timeout", 1, **own)
        limit = "root", "tbf", "rate", "16mbit", "burst", "32kb", "latency", "50ms"
        run("tc", "qdisc", "add", "dev", "port2", *limit)
        job = cluster.pool.submit(model, {"h0": np.ones((2, WIDTH), np.float32)})
        wait_for(lambda: "far is fetching the model" in cluster.command("status", job.id).stdout)
        assert len(job.result(60)["y"]) == 2
        assert "still on the way" in cluster.log("far")
        assert "hung" not in cluster.log("far")
        assert cluster.redis.info("stats")["total_net_output_bytes"] < 1.5 * model.stat().st_size


def test_a_job_is_accepted_only_if_its_results_fit_beside_those_still_to_come(tmp_path):
    graph = edgepool.Graph()
    x = graph.input("x", (1, 4))
    graph.output("y", graph.fully_connected(x, np.ones((4, 10_000), np.float32)))
    inputs = {"x": np.ones((1000, 4), np.float32)}  # Its results take 40 MB.
    with Cluster(tmp_path, "--memory", "64M") as cluster:
        pool = cluster.start_broker().pool
        job = pool.submit(graph, inputs, wait=True)
        with pytest.raises(Refused, match="beside the jobs that it is running"):
            pool.submit(graph, inputs, wait=True)
        cluster.worker("w")
        wait_for(lambda: job.status()["state"] == "done")
        assert len(pool.run(graph, {"x": inputs["x"][:9]})["y"]) == 9
        np.testing.assert_array_equal(job.result()["y"], np.full((1000, 10_000), 4))
        assert len(pool.submit(graph, inputs).result(60)["y"]) == 1000
