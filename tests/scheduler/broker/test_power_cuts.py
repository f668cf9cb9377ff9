"""What a board without a battery does to its broker: torn files, and a clock that steps."""

import re

import numpy as np
import pytest

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.service import new_certificate
from tests.support.cluster import Cluster, command, faketime, script, set_clock, wait_for
from tests.support.network import Network

DAY = 86400
ROWS = script(4)
COMMAND = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$8\r\n12345678\r\n"


def stopped_with_a_job(cluster):
    job = cluster.submit(ROWS, wait=True)
    cluster.broker.terminate()
    cluster.broker.wait()
    (log,) = cluster.folder.glob("data/appendonlydir/*.incr.aof")
    return job, log


@pytest.mark.parametrize(
    "tail",
    [
        bytes(4096),
        COMMAND[:20],
        COMMAND[:-6] + bytes(6),
        b"*1\r\n$5\r\nMULTI\r\n" + COMMAND + COMMAND[:9] + bytes(500),
        b"\xff stale blocks of another file",
    ],
    ids=["zeros", "torn", "zeros in a value", "in a transaction", "stale"],
)
def test_a_torn_tail_is_copied_cut_and_reported(cluster, tail):
    job, log = stopped_with_a_job(cluster)
    log.write_bytes(damaged := log.read_bytes() + tail)
    cluster.start_broker()
    (copy,) = cluster.folder.glob("data/*.before-cut-*")
    assert copy.read_bytes() == damaged
    assert f"{len(tail):,} bytes" in cluster.log("broker")
    assert str(copy) in cluster.log("broker")
    assert cluster.redis.get("k") is None
    cluster.worker("w")
    np.testing.assert_array_equal(job.result(60)["y"], 2 * ROWS + 1)


def test_other_damage_is_refused_and_nothing_is_cut(cluster):
    _, log = stopped_with_a_job(cluster)
    whole, manifest = log.read_bytes(), log.with_name("appendonly.aof.manifest")
    (base,) = log.parent.glob("*.base.*")
    for path, content in [
        (log, whole[:200] + bytes(100) + whole[300:] + bytes(100)),
        (log, re.sub(rb"\$4\r\nHSET", b"$4000000\r\nHSET", whole, count=1)),
        (base, bytes(base.stat().st_size)),
    ]:
        sound = path.read_bytes()
        path.write_bytes(content)
        said = command("broker", "--port", 0, "--data", log.parents[1], code=2).stderr
        assert "is damaged" in said
        assert path.read_bytes() == content
        path.write_bytes(sound)
    manifest.unlink()
    log.with_name("appendonly.aof.2.incr.aof").touch()  # A rewrite was under way.
    assert "is missing" in command("broker", "--port", 0, "--data", log.parents[1], code=2).stderr


@pytest.mark.parametrize("content", [b"", bytes(88), b"file appendonly.aof.1.ba"])
def test_a_torn_manifest_is_written_anew(cluster, content):
    job, log = stopped_with_a_job(cluster)
    manifest = log.with_name("appendonly.aof.manifest")
    sound = manifest.read_bytes()
    manifest.write_bytes(content)
    assert cluster.start_broker().pool.status(job.id)["state"] == "running"
    assert manifest.read_bytes().split()[:12] == sound.split()[:12]
    assert "written anew" in cluster.log("broker")


def test_a_password_of_zeros_is_replaced_and_jobs_are_kept(cluster):
    job, _ = stopped_with_a_job(cluster)
    (cluster.folder / "data/password").write_bytes(bytes(32))
    with Cluster(cluster.folder) as again:
        assert again.start_broker().pool.status(job.id)["state"] == "running"
        assert re.fullmatch("[0-9a-f]{32}", Address.of(again.url).password)
        assert "URL changes" in again.log("broker")


def test_a_torn_certificate_is_replaced(tmp_path):
    (pem := tmp_path / "data/broker.pem").parent.mkdir()
    pem.write_bytes(torn := new_certificate()[:-60] + bytes(60))
    with Network([]) as network, network.cluster(tmp_path) as cluster:
        assert cluster.pool.jobs() == []
        assert pem.with_name("broker.pem.damaged").read_bytes() == torn


@pytest.fixture
def stepping(tmp_path):
    with Cluster(tmp_path, prefix=faketime(tmp_path, 0)) as cluster:
        yield cluster.start_broker()


def step_to(cluster, days):
    before = cluster.redis.time()[0]
    set_clock(cluster.folder, days * DAY)
    wait_for(lambda: abs(cluster.redis.time()[0] - before) > DAY)


@pytest.mark.parametrize("days", [30, -30])
def test_results_stay_and_jobs_go_on_when_the_clock_steps(stepping, days):
    stepping.worker("w")
    finished = stepping.submit(ROWS)
    wait_for(lambda: finished.status()["state"] == "done")
    submitted, streamed = script(60, seconds=0.03), script(61, seconds=0.03)
    run = stepping.start_run(streamed, "--batch-size", 2)
    wait_for(lambda: len(stepping.ran()) > len(ROWS))
    running = stepping.submit(submitted, batch_size=2)
    step_to(stepping, days)
    assert 7 * DAY - 600 < finished.status()["expires_in"] <= 7 * DAY
    np.testing.assert_array_equal(running.result(60)["y"], 2 * submitted + 1)
    assert 0 < running.status()["seconds"] < 600
    stepping.finish_run(run, streamed)
    assert len(stepping.ran()) == len(ROWS) + 60 + 61
    np.testing.assert_array_equal(finished.result()["y"], 2 * ROWS + 1)


@pytest.mark.slow
def test_results_outlive_a_step_between_starts_and_expire_in_running_time(stepping):
    worker = stepping.worker("w")
    job = stepping.submit(ROWS)
    wait_for(lambda: job.status()["state"] == "done")
    worker.terminate()
    worker.wait()
    stepping.broker.terminate()
    stepping.broker.wait()
    set_clock(stepping.folder, 30 * DAY)
    left = stepping.start_broker().pool.status(job.id)["expires_in"]
    assert 7 * DAY - 600 < left <= 7 * DAY
    stepping.redis.zincrby("edgepool:jobs", 15 - left, job.id)  # All but 15 s of the week pass.
    assert job.status()["state"] == "done"
    wait_for(lambda: not stepping.redis.keys("edgepool:job*"))  # Only the broker calls the ledger.
