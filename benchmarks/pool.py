"""What the pool adds to the kernels, and how it scales.

    python -m benchmarks.pool [MEASURE...]

Every figure comes from a real Redis and real Celery workers on this machine.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil

import edgepool
from benchmarks.models import model_path
from benchmarks.timing import seconds
from edgepool.scheduler.importers import load_model
from tests.support.cluster import EDGEPOOL, Cluster, script, wait_for

MB = 2**20


def image_rows(count, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 256, (count, 3, 224, 224), np.uint8).astype(dtype)


def real_worker(cluster, name, prefix=()):
    """The product's own command, where `Cluster.worker` would script the kernels."""
    options = ["--name", name, "--threads", 1, "--backends", "neon"]
    process = cluster.start([*prefix, *EDGEPOOL, "worker", *options, "--tag", name], name)
    wait_for(lambda: name in cluster.names(), 600)
    return process


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def taking_pixels(path, folder):
    """The model with a uint8 input, whose rows are a quarter of the size."""
    model = onnx.load(path)
    port = model.graph.input[0]
    cast = onnx.helper.make_node("Cast", ["pixels"], [port.name], to=onnx.TensorProto.FLOAT)
    model.graph.node.insert(0, cast)
    port.name, port.type.tensor_type.elem_type = "pixels", onnx.TensorProto.UINT8
    onnx.save(model, folder / "pixels.onnx")
    return folder / "pixels.onnx"


def bare_session(model, count, dtype, barrier):
    session = edgepool.Session(model, backends="neon", threads=1)
    inputs = {session.inputs[0].name: image_rows(count, dtype)}
    while True:
        barrier.wait()
        session.map(inputs)
        barrier.wait()


def scaling(cluster):
    """ResNet-18 on float32 rows. Redis and the client share the cores with the workers."""
    compare_scaling(model_path("resnet18"), np.float32)


def scaling_uint8(cluster):
    compare_scaling(taking_pixels(model_path("resnet18"), cluster.folder), np.uint8)


def sessions(cluster):
    """Only two workers and two bare sessions, which takes half as long."""
    compare_scaling(model_path("resnet18"), np.float32, sizes=[2])


def sessions_uint8(cluster):
    compare_scaling(taking_pixels(model_path("resnet18"), cluster.folder), np.uint8, sizes=[2])


def compare_scaling(model, dtype, sizes=(1, 2), count=1000, rounds=3):
    """A pool's time includes planning the job and sending its weights, but not reading the file."""
    graph = load_model(model)
    inputs = {graph.inputs[0].name: image_rows(count, dtype)}
    spawning = multiprocessing.get_context("spawn")
    barrier = spawning.Barrier(3)
    runs = {"two sessions": lambda: (barrier.wait(), barrier.wait())}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            session = spawning.Process(
                target=bare_session, args=(model, count // 2, dtype, barrier)
            )
            session.start()
            stack.callback(session.kill)
        runs["two sessions"]()
        for size in sizes:
            pool = stack.enter_context(edgepool.Pool.local(size, "neon", threads=1))
            pool.run(graph, inputs, limit=200 * size)
            name = "one worker" if size == 1 else "two workers"
            runs[name] = functools.partial(pool.run, graph, inputs)
        rounds = np.array([[seconds(run) for run in runs.values()] for _ in range(rounds)])
    times = dict(zip(runs, rounds.T, strict=True))
    rates = ", ".join(f"{name} {count / np.median(took):.1f}" for name, took in times.items())
    print(np.dtype(dtype), "rows a second:", rates)
    two = times.pop("two workers")
    for name, took in times.items():
        print(f"  two workers over {name}: {np.median(took / two):.2f}")


def overhead(cluster, tasks=3000):
    """Tasks of one 16-byte row each, so that the bytes and the kernel cost next to nothing."""
    parts = {
        "client": [psutil.Process()],
        "Redis": family(cluster.broker),
        "worker": family(real_worker(cluster, "w")),
    }
    cluster.pool.run(cluster.model, {"script": script(10)}, batch_size=1)
    before = {name: cpu_seconds(processes) for name, processes in parts.items()}
    wall = seconds(lambda: cluster.pool.run(cluster.model, {"script": script(tasks)}, batch_size=1))
    each = {name: (cpu_seconds(p) - before[name]) / tasks * 1e3 for name, p in parts.items()}
    listed = ", ".join(f"{name} {ms:.2f}" for name, ms in each.items())
    print(f"CPU a task: {sum(each.values()):.2f} ms ({listed}); {tasks / wall:.0f} tasks a second")


def transfer(cluster, rounds=20):
    """From the end of one stage's kernels to the start of the next one's, read from a trace."""
    real_worker(cluster, "w")
    inputs, trace = {"script": script(1, width=1_250_000)}, cluster.folder / "trace.json"
    options = {"split": "workload", "trace": trace}

    def gap(run):
        run()
        spans = sorted(json.loads(trace.read_text())["traceEvents"], key=lambda e: e.get("ts", 0))
        sends, fetches = ([e for e in spans if e["name"] == n] for n in ("send rows", "fetch rows"))
        return (fetches[1]["ts"] + fetches[1]["dur"] - sends[0]["ts"]) / 1e3

    for name, run in {
        "run": lambda: cluster.pool.run(cluster.model, inputs, **options),
        "submit": lambda: cluster.pool.submit(cluster.model, inputs, **options).result(),
    }.items():
        before = cpu_seconds(family(cluster.broker))
        median = statistics.median(gap(run) for _ in range(rounds))
        redis_ms = (cpu_seconds(family(cluster.broker)) - before) / (3 * rounds * 5) * 1e3
        print(f"{name}: 5 MB between stages in {median:.1f} ms; Redis CPU {redis_ms:.2f} ms a MB")


def fleet(cluster, workers=32, ideal=12.0, count=20_000):
    """Simulated compute: kernels are replaced by timed waits, at speeds from 1 to 10."""
    speeds = np.linspace(1, 10, workers)
    for number, speed in enumerate(speeds):
        cluster.worker(f"w{number}", env={"SLOWNESS": str(1 / speed), "RAN": ""}, wait=False)
    wait_for(lambda: len(cluster.names()) == workers, 300)
    rows = script(count, seconds=ideal * speeds.sum() / count)
    took = seconds(lambda: cluster.pool.run(cluster.model, {"script": rows}))
    print(f"simulated compute, {workers} workers: {took:.2f} s, {took / ideal:.3f} of the ideal")


def memory(cluster):
    """The client's own pages leave out the input, which the system maps from the file."""
    real_worker(cluster, "w")
    for count in (10_000, 1_000_000):
        for name in ("rows.npy", "out.npz"):
            (cluster.folder / name).unlink(missing_ok=True)
        run = cluster.start_run(script(count, width=64))
        client = redis = 0
        while run.poll() is None:
            pages = psutil.Process(run.pid).memory_info()
            client = max(client, pages.rss - pages.shared)
            redis = max(redis, cluster.redis.info("memory")["used_memory"])
            time.sleep(0.01)
        assert run.returncode == 0, cluster.log("run")
        print(f"{count:,} rows: client {client / MB:.0f} MB, Redis {redis / MB:.0f} MB at most")


def footprint(cluster):
    worker, model = real_worker(cluster, "w"), model_path("mobilenet_v2")
    inputs = {edgepool.Graph.load(model).inputs[0]: image_rows(500)}
    job, resident, proportional = cluster.pool.submit(model, inputs), 0, 0
    while job.status()["state"] == "running":
        pages = [process.memory_full_info() for process in family(worker)]
        resident = max(resident, sum(page.rss for page in pages))
        proportional = max(proportional, sum(page.pss for page in pages))
    print(f"MobileNetV2: {resident / MB:.0f} MB RSS summed, {proportional / MB:.0f} MB PSS")


def disk(cluster):
    real_worker(cluster, "w")
    inputs = {"script": script(2000, width=12_500)}

    def written(action):
        def total():
            redis = family(cluster.broker)[1].io_counters()
            return redis.write_bytes

        before = total()
        action()
        time.sleep(1.5)
        return (total() - before) / MB

    run = written(lambda: cluster.pool.run(cluster.model, inputs))
    submit = written(lambda: cluster.pool.submit(cluster.model, inputs).result())
    idle = written(lambda: time.sleep(5))
    print(f"MB written for 95 MB in and 95 MB out: run {run:.2f}, submit {submit:.0f}, idle {idle}")


MEASURES = {
    m.__name__: m
    for m in (scaling, scaling_uint8, overhead, transfer, fleet, memory, footprint, disk)
}
PARTS = {m.__name__: m for m in (sessions, sessions_uint8)}
"""These run only when they are named."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=", ".join(MEASURES | PARTS))
    for measure in parser.parse_args().measures or MEASURES:
        with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as started:
            (MEASURES | PARTS)[measure](started.start_broker())
        sys.stdout.flush()
