"""Sensors, cores and limits, on made-up copies of real boards' /sys."""

import os
import subprocess
import sys

import pytest

from edgepool.ops.limits import cpu_quota, machine_memory
from edgepool.ops.runtime import cores
from edgepool.worker.board.sensors import vitals
from edgepool.worker.settings import WorkerSettings, plan_slots
from tests.support.cluster import command

BIG, LITTLE = (4, 5, 6, 7), (0, 1, 2, 3)
POLICY = "devices/system/cpu/cpufreq/policy0"
PI = {
    "class/thermal/thermal_zone0/temp": 55000,
    "class/hwmon/hwmon1/name": "rpi_volt",
    "class/hwmon/hwmon1/in0_lcrit_alarm": 0,
    f"{POLICY}/cpuinfo_max_freq": 2400000,
    f"{POLICY}/scaling_max_freq": 2400000,
    f"{POLICY}/scaling_cur_freq": 1500000,
}


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def test_sensors_that_sleep_or_babble_are_left_out(tmp_path):
    readings = enumerate([47400, -256000, "n/a", "é", ""])
    tree(tmp_path, {f"class/thermal/thermal_zone{n}/temp": text for n, text in readings})
    (sleeping := tmp_path / "class/thermal/thermal_zone4/temp").unlink()
    os.mkfifo(sleeping)  # While it has a silent writer, a read answers EAGAIN.
    with open(sleeping, "r+b", buffering=0):
        assert vitals(tmp_path)["temperature"] == 47.4
        (tmp_path / "class/thermal/thermal_zone0/temp").unlink()
        assert vitals(tmp_path)["temperature"] is None


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"class/hwmon/hwmon1/in0_lcrit_alarm": 1},
        {"class/thermal/thermal_zone0/temp": 84000},
        {f"{POLICY}/scaling_max_freq": 1500000},
    ],
)
def test_a_raspberry_pi_without_get_throttled_shows_its_throttling(tmp_path, change):
    assert vitals(tree(tmp_path, PI | change))["throttled"] is bool(change)


def threads_by_cores(count, fast=BIG, quota=None):
    threads = {}
    for number in range(count):
        worker = WorkerSettings("w", 2**30, share=(number, count))
        for plan in plan_slots(worker, range(8), fast, [], quota):
            threads[plan.cores] = threads.get(plan.cores, 0) + plan.threads
    return threads


@pytest.mark.parametrize("count", range(1, 9))
def test_workers_on_an_rk3588_put_one_thread_on_each_core(count):
    assert threads_by_cores(count) == {BIG: 4, LITTLE: 4}
    assert threads_by_cores(count, fast=range(8)) == {(): 8}


def test_a_cpu_quota_is_spent_on_the_fast_cores():
    assert threads_by_cores(1, quota=2) == {BIG: 2}
    assert threads_by_cores(3, quota=2) == {BIG: 3}


@pytest.mark.parametrize(("quota", "threads"), [(None, 4), (2, 2), (6, 4)])
def test_a_run_in_one_process_keeps_within_the_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(cores, "fast_cores", lambda: BIG)
    monkeypatch.setattr(cores, "_quota", lambda: quota)
    assert cores.default_threads() == threads


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "memory.max": 2**28, "cpu.max": "150000 100000"},
        {
            "proc/self/cgroup": "0::/system.slice/edgepool-worker.service",
            "system.slice/memory.max": "max",
            "system.slice/cpu.max": "200000 100000",
            "system.slice/edgepool-worker.service/memory.max": 2**28,
            "system.slice/edgepool-worker.service/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
            "memory/memory.limit_in_bytes": 2**28,
            "cpu/cpu.cfs_quota_us": 200000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["container", "systemd", "version 1"],
)
def test_the_limits_of_cgroups_are_heeded(tmp_path, files):
    assert cpu_quota(tmp_path) is None
    tree(tmp_path, {n if "proc" in n else f"sys/fs/cgroup/{n}": v for n, v in files.items()})
    assert (machine_memory(tmp_path), cpu_quota(tmp_path)) == (2**28, 2)


def test_a_worker_under_ulimit_advertises_no_more(cluster):
    cluster.worker("w", prefix=["prlimit", f"--as={2**30}"])
    (worker,) = cluster.pool.workers()
    assert worker["total_memory"] == 2**30
    assert 0 < worker["memory"] < worker["free_memory"] < 2**30


def test_redis_6_is_refused_with_the_way_to_a_newer_one(tmp_path):
    tree(tmp_path, {"redis-server": "#!/bin/sh\necho Redis server v=6.0.16 sha=00000000:0"})
    (tmp_path / "redis-server").chmod(0o755)
    path = {"PATH": str(tmp_path)}
    said = command("broker", "--port", 0, "--data", tmp_path / "data", code=2, env=path).stderr
    assert "is Redis 6.0.16, and edgepool needs Redis 7" in said
    assert "packages.redis.io" in said
    local = [sys.executable, "-c", "import edgepool; edgepool.Pool.local()"]
    done = subprocess.run(local, env=os.environ | path, capture_output=True, text=True)
    assert "needs Redis 7" in done.stderr
