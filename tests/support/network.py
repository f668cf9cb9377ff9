"""A private network of namespaces: a hub, where the broker and the test are, and boards.

The test's own thread moves into the hub, so nothing listens on this machine's real interfaces.
"""

import contextlib
import ctypes
import os
import subprocess
import uuid

import pytest

from tests.support.cluster import Cluster

_CLONE_NEWNET = 0x40000000
_DROP_ALL = """table inet cut {
    chain incoming { type filter hook input priority 0; policy drop; }
    chain outgoing { type filter hook output priority 0; policy drop; }
}"""


def run(*words, **options):
    subprocess.run(words, check=True, text=True, **options)


def enter(file):
    assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


class Network:
    def __init__(self, boards):
        self._boards, self._id = list(boards), uuid.uuid4().hex[:8]
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        with self._stack as stack:
            for name in ("hub", *self._boards):
                run("ip", "netns", "add", self._name(name))
                stack.callback(run, "ip", "netns", "delete", self._name(name))
            stack.callback(enter, stack.enter_context(open("/proc/thread-self/ns/net")))
            with open(f"/run/netns/{self._name('hub')}") as hub:
                enter(hub)
            self._wire()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _name(self, board):
        return f"edgepool-{self._id}-{board}"

    def _wire(self):
        """The addresses are from the range that is set aside for tests."""
        hub = ["link set lo up", "link add lan type bridge", "address add 192.0.2.1/24 dev lan"]
        run("ip", "-batch", "-", input="\n".join([*hub, "link set lan up"]))
        for number, board in enumerate(self._boards, 2):
            peer = ["peer", "name", "eth0", "netns", self._name(board)]
            run("ip", "link", "add", f"port{number}", "up", "master", "lan", "type", "veth", *peer)
            steps = [f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up"]
            run(*self.inside(board), "ip", "-batch", "-", input="\n".join(steps))

    @contextlib.contextmanager
    def cluster(self, folder):
        with Cluster(folder, "--lan") as cluster:
            yield cluster.start_broker()

    def inside(self, board):
        return ["ip", "netns", "exec", self._name(board)]

    def cut(self, board):
        run(*self.inside(board), "nft", "-f", "-", input=_DROP_ALL)

    def mend(self, board):
        run(*self.inside(board), "nft", "delete", "table", "inet", "cut")
