"""Faults at random, from a seed, while a `run` and a `submit` share the pool.

EDGEPOOL_CHAOS_SEEDS sets how many seeds run. With odd seeds, the client of the `run` and one worker
are each behind a slow and lossy link.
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
from tests.support.cluster import Cluster, kernel_processes, script, signal_tree, wait_for
from tests.support.network import Network
from tests.support.scripted_worker import CRASH
from tests.support.slow_link import WIFI, Conditions

FAULTS_A_SEED = 6
ROWS = 160


class Chaos:
    """Each public method is a fault."""

    def __init__(self, cluster, seed):
        self._cluster, self._random = cluster, random.Random(seed)
        self._workers = {name: self._start_worker(name, wait=False) for name in "ab"}
        wait_for(lambda: len(cluster.names()) == 2)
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
        self._workers[name] = self._start_worker(f"{name}{self._count}")
        return old

    def _start_worker(self, name, wait=True):
        with self._at(name[0]):
            return self._cluster.worker(name, wait=wait)

    def _at(self, place):
        return contextlib.nullcontext()

    def _submit(self):
        size = self._random.choice([1, 3, 8])
        options = {"batch_size": size, "split": self._split, "wait": True}
        self._job = self._cluster.submit(self._submitted, **options)

    def _start_run(self):
        options = ["--batch-size", self._random.choice([1, 2, 5]), "--split", self._split, "--wait"]
        with self._at("client"):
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


class ChaosOverLinks(Chaos):
    def __init__(self, cluster, seed, network):
        self._network = network
        super().__init__(cluster, seed)

    def change_a_link(self):
        speeds, delays, losses = [1, 20, 100], [5, 30, 150], [0, 0.002, 0.03]
        self._any_link().set(Conditions(*map(self._random.choice, (speeds, delays, losses))))

    def cut_a_link(self):
        (link := self._any_link()).set(WIFI._replace(loss=1))
        time.sleep(self._random.choice([0.5, 2, 7, 11]))
        link.set(WIFI)

    def _any_link(self):
        return self._network.links[self._random.choice(sorted(self._network.links))]

    def _at(self, place):
        return self._network.visiting(place if place in self._network.links else "hub")


@pytest.mark.parametrize("seed", range(int(os.environ.get("EDGEPOOL_CHAOS_SEEDS", "2"))))
def test_every_row_has_its_value_whatever_happens(tmp_path, seed):
    with contextlib.ExitStack() as stack:
        if seed % 2:
            network = stack.enter_context(Network(b=WIFI, client=WIFI))
            cluster = stack.enter_context(network.cluster(tmp_path))
            chaos = ChaosOverLinks(cluster, seed, network)
        else:
            cluster = stack.enter_context(Cluster(tmp_path)).start_broker()
            chaos = Chaos(cluster, seed)
        chance = random.Random(f"faults {seed}")
        faults = [name for name in dir(chaos) if not name.startswith("_")]
        wait_for(cluster.ran)
        for fault in chance.choices(faults, k=FAULTS_A_SEED):
            time.sleep(chance.uniform(0, 0.8))
            print(fault)
            getattr(chaos, fault)()
        chaos._check()
