"""The pool over slow links, each with a round trip of 30 ms.

    python -m benchmarks.links [MEASURE...]

It needs root, to make network namespaces. The broker uses TLS, as with `--lan`.
"""

import argparse
import contextlib
import io
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import edgepool
from benchmarks.models import model_path
from benchmarks.pool import real_worker
from benchmarks.timing import seconds
from tests.support.cluster import script, wait_for
from tests.support.network import Network
from tests.support.photos import grainy
from tests.support.slow_link import WIFI, Conditions

WIDTH_OF_50_KB = 12_500
CLASSIFYING = {"preprocess": "imagenet", "top_k": 5}


def jpegs(count, width, height, quality=85):
    """Eight different photos, repeated."""
    files = [io.BytesIO() for _ in range(8)]
    for seed, file in enumerate(files):
        grainy(width, height, seed).save(file, "JPEG", quality=quality)
    return [files[number % len(files)].getvalue() for number in range(count)]


def rate(pipeline, rows, warming):
    """Rows a second for a whole job, after one of so many rows."""
    pipeline(rows[:warming])
    return len(rows) / seconds(lambda: pipeline(rows))


def board_photos(network, cluster, count=800):
    """One board, ResNet-18 on photos, on a link that is a third faster than it computes."""
    photos = jpegs(count, 500, 375)
    classify = edgepool.Pipeline(model_path("resnet18"), cluster.pool, **CLASSIFYING)
    near = real_worker(cluster, "near")
    on_loopback = rate(classify, photos, 100)
    cluster.pool.drain("near")
    near.wait()
    mbit = 4 / 3 * on_loopback * 8e-6 * np.mean([len(photo) for photo in photos])
    network.links["far"].set(Conditions(mbit, 30))
    real_worker(cluster, "far", network.inside("far"))  # It has the model in the shared cache.
    behind = rate(classify, photos, 100)
    print(
        f"a board: {on_loopback:.1f} photos a second on loopback, {behind:.1f} at "
        f"{mbit:.0f} Mbit/s, a ratio of {behind / on_loopback:.2f}"
    )


def board_rows(network, cluster, count=500):
    """Simulated compute of 50 rows a second, on rows of 50 KB. Results are small, then as large."""
    cluster.worker("far", prefix=network.inside("far"))
    rows = script(count, seconds=1 / 50, width=WIDTH_OF_50_KB)
    for results, options in (("small", {"top_k": 5}), ("50 KB", {})):
        found = rate(edgepool.Pipeline(cluster.model, cluster.pool, **options), rows, 8)
        print(
            f"a board on a lossy link: {found:.1f} rows of 50 KB a second, with {results} results"
        )


@contextlib.contextmanager
def far_client(network, cluster):
    with network.visiting("far"), edgepool.Pool(cluster.url) as pool:
        yield pool


def client_tasks(network, cluster, count=3000):
    real_worker(cluster, "near")
    with far_client(network, cluster) as pool:
        found = rate(edgepool.Pipeline(cluster.model, pool, batch_size=1), script(count), 8)
    print(f"a client on a lossy link: {found:.0f} tasks a second")


def client_rows(network, cluster, count=600):
    real_worker(cluster, "near")
    rows = script(count, width=WIDTH_OF_50_KB)
    with far_client(network, cluster) as pool:
        run = rate(edgepool.Pipeline(cluster.model, pool), rows, 8)
        jobs, half = [], {"script": rows[: count // 2]}
        submit = count / 2 / seconds(lambda: jobs.append(pool.submit(cluster.model, half)))
        results = count / 2 / seconds(jobs[0].result)
    print(
        f"a client on a lossy link, in rows of 50 KB a second: run {run:.1f}, submit {submit:.1f}, "
        f"results {results:.1f}; the link's frames hold {WIFI.mbit * 1448 / 1514 / 0.4:.1f}"
    )


def client_photos(network, cluster, count=60):
    real_worker(cluster, "near")
    photos, model = jpegs(count, 4000, 3000, quality=92), model_path("resnet18")
    near = edgepool.Pipeline(model, cluster.pool, **CLASSIFYING)
    near(photos[:2])  # The pool now holds the model.
    with far_client(network, cluster) as pool:
        found = rate(edgepool.Pipeline(model, pool, **CLASSIFYING), photos, 2)
    size = len(photos[0]) / 1e6
    print(
        f"a client on a lossy link: {found:.1f} photos of {size:.1f} MB a second; "
        f"the link would carry {WIFI.mbit / 8 / size:.1f} whole"
    )


def round_trips(network, cluster):
    """Counted by the time that a small job gains from a longer delay."""
    real_worker(cluster, "near")
    rows = {"script": script(4)}

    def times(round_trip_ms):
        network.links["far"].set(Conditions(100, round_trip_ms))
        with network.visiting("far"):
            start, pool, jobs = time.perf_counter(), edgepool.Pool(cluster.url), []
            found = {"connecting": time.perf_counter() - start}
            warm = edgepool.Pipeline(cluster.model, pool)
            found["run"] = seconds(lambda: pool.run(cluster.model, rows))
            found["submit"] = seconds(lambda: jobs.append(pool.submit(cluster.model, rows)))
            found["results"] = seconds(jobs[0].result)
            warm(rows)
            found["a warm call"] = seconds(lambda: warm(rows))
            warm.close(), pool.close()
        return found

    _, short, long = times(10), times(10), times(110)
    print("round trips:", ", ".join(f"{x} {(long[x] - short[x]) / 0.1:.0f}" for x in long))


def backlog(network, cluster, count=300, patience=45):
    """Small jobs are queued, and then a board joins."""
    with ThreadPoolExecutor(30) as threads:
        list(threads.map(lambda _: cluster.submit(script(1), wait=True), range(count)))
    cluster.worker("far", prefix=network.inside("far"))
    start = time.monotonic()
    with contextlib.suppress(AssertionError):
        wait_for(lambda: len(cluster.ran()) >= count, patience)
        wait_for(lambda: all(job["state"] == "done" for job in cluster.pool.jobs()), 5)
    took = time.monotonic() - start
    done = sum(job["state"] == "done" for job in cluster.pool.jobs())
    print(f"{done} of {count} queued jobs are done {took:.1f} s after a board joins")


MEASURES = {
    m.__name__: m
    for m in (
        *(board_photos, board_rows, backlog),
        *(client_tasks, client_rows, client_photos, round_trips),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=", ".join(MEASURES))
    for measure in parser.parse_args().measures or MEASURES:
        with (
            tempfile.TemporaryDirectory() as folder,
            Network(far=WIFI) as network,
            network.cluster(Path(folder)) as started,
        ):
            MEASURES[measure](network, started)
