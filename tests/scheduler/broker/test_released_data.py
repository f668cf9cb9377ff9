"""A broker's folder that 0.1.0 wrote opens whole. Its jobs do not age while no broker runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.cluster import Cluster, faketime, script

ARRAYS = {"done": script(5), "half-done": script(12, seconds=0.125), "queued": script(7)}
COLOURS = {"a.png": (250, 100, 0), "b.png": (10, 200, 90), "é.png": (120, 0, 255)}
LABELS = ["red", "green", "blue"]
DAY = 86400


def check_photos(cluster, job):
    out = cluster.folder / f"{job}.jsonl"
    cluster.command("results", job, "-o", out, code=3)
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert [record["id"] for record in records] == list(COLOURS)
    for record, colour in zip(records, COLOURS.values(), strict=True):
        powers = np.exp(np.divide(colour, 255))
        assert record["top"] == [
            {"index": i, "label": LABELS[i], "score": pytest.approx(powers[i] / powers.sum(), 1e-5)}
            for i in np.argsort(-powers)[:2]
        ]


@pytest.mark.parametrize(("release", "years"), [("0_1_0", 20), ("0_1_0", -20), ("bc56d9e", 0)])
def test_every_job_gives_its_values_at_any_date(tmp_path, release, years):
    """`data_0_1_0/make.py` also made the data of the later commit, in a checkout of that."""
    stored = Path(__file__).with_name(f"data_{release}")
    shutil.unpack_archive(stored / "broker.tar.gz", tmp_path, filter="data")
    jobs = json.loads((stored / "jobs.json").read_text())
    with Cluster(tmp_path, prefix=faketime(tmp_path, years * 365 * DAY)) as cluster:
        cluster.start_broker()
        before = {name: cluster.pool.status(job) for name, job in jobs.items()}
        assert 6.9 * DAY < before["done arrays"]["expires_in"] <= 7 * DAY
        assert 0 < before["half-done arrays"]["rows"] < 12
        assert before["queued photos"]["rows"] == 0
        cluster.worker("w")
        for state, rows in ARRAYS.items():
            found = cluster.pool.job(jobs[f"{state} arrays"]).result(120)
            np.testing.assert_array_equal(found["y"], 2 * rows + 1)
        for state in ("done", "queued"):
            check_photos(cluster, jobs[f"{state} photos"])
            assert cluster.pool.status(jobs[f"{state} photos"])["failed"] == 1
        assert not cluster.redis.exists("edgepool:active", "edgepool:adopting", "edgepool:leases")
        assert not cluster.redis.keys("edgepool:job:*:r[ou]*")
