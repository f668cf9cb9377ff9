"""How broker.tar.gz was made. It ran in a checkout of 0.1.0, as `python make.py OUT_FOLDER`.

The archive is what users stored with that release, so it is never made again. It has no password.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import onnx
from PIL import Image

from tests.pool.cluster import Cluster, script, wait_for

COLOURS = {"a.png": (250, 100, 0), "b.png": (10, 200, 90), "é.png": (120, 0, 255)}
MODEL = """<ir_version: 8, opset_import: ["": 17]>
    colours (float[rows, 3, 8, 8] photo) => (float[rows, 3] scores) {
        means = ReduceMean <axes = [2, 3], keepdims = 0> (photo)
        scores = Softmax(means)
    }"""

out = Path(sys.argv[1]).resolve()
with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
    os.chdir(folder)
    onnx.save(onnx.parser.parse_model(MODEL), "colours.onnx")
    Path("labels.txt").write_text("red\ngreen\nblue\n")
    Path("photos").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (20, 12), colour).save(f"photos/{name}")
    Path("photos/torn.png").write_bytes(Path("photos/a.png").read_bytes()[:45])

    def photos():
        options = ["--mean", "0,0,0", "--std", "1,1,1", "--top-k", 2, "--labels", "labels.txt"]
        return cluster.command(
            "submit", "colours.onnx", "photos", *options, "--wait"
        ).stdout.strip()

    worker = cluster.start_broker().worker("board")
    jobs = {"done arrays": cluster.submit(script(5), batch_size=2).id, "done photos": photos()}
    wait_for(lambda: all(job["state"] == "done" for job in cluster.pool.jobs()))
    cluster.redis.bgrewriteaof()
    wait_for(lambda: not cluster.redis.info("persistence")["aof_rewrite_in_progress"])
    half = cluster.submit(script(12, seconds=0.125), batch_size=2, split="workload")
    wait_for(lambda: half.status()["rows"] >= 4)
    cluster.kill(worker)
    jobs["half-done arrays"] = half.id
    jobs["queued arrays"] = cluster.submit(script(7), batch_size=3, wait=True).id
    jobs["queued photos"] = photos()
    cluster.broker.terminate()
    cluster.broker.wait()
    with tarfile.open(out / "broker.tar.gz", "w:gz") as archive:
        archive.add("data/appendonlydir")
    (out / "jobs.json").write_text(json.dumps(jobs, indent=1) + "\n")
