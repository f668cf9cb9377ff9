"""Faults at random, from a seed, while a `run` and a `submit` share the pool.

EDGEPOOL_CHAOS_SEEDS sets how many seeds run.
"""

import contextlib
import os
import random
import shutil
import signal
import time

import numpy as np
import psutil
import pytest

from edgepool.scheduler.errors import JobGone
from tests.support.cluster import kernel_processes, script, signal_tree, wait_for
from tests.support.scripted_worker import CRASH

FAULTS_A_SEED = 6
ROWS = 160


class Chaos:
    """Each public method is a fault."""

    def __init__(self, cluster, seed):
        self._cluster, self._random = cluster, random.Random(seed)
        self._workers = dict(zip("ab", cluster.workers("a", "b"), strict=True))
        self._count = 0
        self._split = self._random.choice(["auto", "workload"])
        self._streamed = script(ROWS, seconds=0.04)
        self._guilty = self._random.randrange(ROWS)
        self._submitted = script(ROWS, seconds=0.03, faults={self._guilty: CRASH}, width=5)
        self._submit()
        self._start_run()

    def kill_a_worker(self):
        self._cluster.kill(self._replaced())

    def drain_a_worker(self):
        self._replaced().terminate()

    def freeze_a_worker(self):
        worker = self._any_worker()
        signal_tree(worker, signal.SIGSTOP)
        time.sleep(self._random.choice([0.5, 2, 7]))
        signal_tree(worker, signal.SIGCONT)

    def kill_a_kernel_process(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in kernel_processes(self._any_worker()):
                process.kill()

    def drop_connections(self):
        self._cluster.redis.client_kill_filter(_type="normal", skipme=True)

    def restart_redis(self):
        self._cluster.kill(self._cluster.broker)
        self._cluster.start_broker()

    def empty_redis(self):
        self._cluster.kill(self._cluster.broker)
        shutil.rmtree(self._cluster.folder / "data" / "appendonlydir")
        self._cluster.start_broker()
        with pytest.raises(JobGone):
            self._job.status()
        self._submit()

    def fill_redis(self):
        self._cluster.redis.config_set("maxmemory", "1")
        time.sleep(self._random.uniform(0.2, 1.5))
        self._cluster.redis.config_set("maxmemory", "1gb")

    def kill_the_client(self):
        signal_tree(self._run, signal.SIGSTOP)
        if (self._cluster.folder / "out.npz").exists():
            signal_tree(self._run, signal.SIGCONT)
        else:
            self._cluster.kill(self._run)
            self._start_run()

    def _any_worker(self):
        return self._workers[self._random.choice(sorted(self._workers))]

    def _replaced(self):
        name = self._random.choice(sorted(self._workers))
        old, self._count = self._workers[name], self._count + 1
        self._workers[name] = self._cluster.worker(f"{name}{self._count}")
        return old

    def _submit(self):
        size = self._random.choice([1, 3, 8])
        options = {"batch_size": size, "split": self._split, "wait": True}
        self._job = self._cluster.submit(self._submitted, **options)

    def _start_run(self):
        options = ["--batch-size", self._random.choice([1, 2, 5]), "--split", self._split, "--wait"]
        self._run = self._cluster.start_run(self._streamed, *options)

    def _check(self):
        if self._run.wait(180) == 2:  # It started just when Redis was down, and was refused.
            assert "Cannot reach" in self._cluster.log("run").splitlines()[-1]
            self._start_run()
        self._cluster.finish_run(self._run, self._streamed)
        found = self._job.result(timeout=120, partial=True)["y"]
        assert list(self._job.failures) == [self._guilty]
        np.testing.assert_array_equal(found, 2 * np.delete(self._submitted, self._guilty, 0) + 1)
        assert self._cluster.leftovers() == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEPOOL_CHAOS_SEEDS", "2"))))
def test_every_row_has_its_value_whatever_happens(cluster, seed):
    chaos, chance = Chaos(cluster, seed), random.Random(f"faults {seed}")
    faults = [name for name in vars(Chaos) if not name.startswith("_")]
    wait_for(cluster.ran)
    for fault in chance.choices(faults, k=FAULTS_A_SEED):
        time.sleep(chance.uniform(0, 0.8))
        print(fault)
        getattr(chaos, fault)()
    chaos._check()
