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
from tests.support.slow_link import SlowLink

_CLONE_NEWNET = 0x40000000
_DROP_ALL = """table inet cut {
    chain incoming { type filter hook input priority 0; policy drop; }
    chain outgoing { type filter hook output priority 0; policy drop; }
}"""


def run(*words, **options):
    subprocess.run(words, check=True, text=True, **options)


def enter(file):
    assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


def _addressing(device, number):
    """TCP is CUBIC, as on a board, whatever this machine's own default. Losses slow it most."""
    return [
        f"address add 192.0.2.{number}/24 dev {device}",
        f"route change 192.0.2.0/24 dev {device} congctl cubic",
    ]


class Network:
    """Each keyword is a board behind a link with those `Conditions`. `links` can change them."""

    def __init__(self, boards=(), **slow):
        self._boards, self._slow, self._id = [*boards, *slow], slow, uuid.uuid4().hex[:8]
        self.links = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        with self._stack as stack:
            for name in ("hub", *self._boards):
                run("ip", "netns", "add", self._name(name))
                stack.callback(run, "ip", "netns", "delete", self._name(name))
            stack.enter_context(self.visiting("hub"))
            self._wire(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _name(self, board):
        return f"edgepool-{self._id}-{board}"

    def _wire(self, stack):
        """The addresses are from the range that is set aside for tests."""
        hub = ["link set lo up", "link add lan type bridge", "link set lan up"]
        run("ip", "-batch", "-", input="\n".join([*hub, *_addressing("lan", 1)]))
        for number, board in enumerate(self._boards, 2):
            port, there = f"port{number}", f"netns {self._name(board)}"
            if board in self._slow:
                self.links[board] = SlowLink(port, "eth0", self._slow[board])
                stack.callback(self.links[board].close)
                making = f"link set eth0 {there}"
            else:
                making = f"link add {port} type veth peer name eth0 {there}"
            run("ip", "-batch", "-", input=f"{making}\nlink set {port} up master lan")
            steps = ["link set eth0 up", *_addressing("eth0", number)]
            run(*self.inside(board), "ip", "-batch", "-", input="\n".join(steps))

    @contextlib.contextmanager
    def visiting(self, board):
        """Moves this thread to a board, and with it the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as home:
            with open(f"/run/netns/{self._name(board)}") as there:
                enter(there)
            try:
                yield
            finally:
                enter(home)

    @contextlib.contextmanager
    def cluster(self, folder):
        with Cluster(folder, "--lan", "--host", "192.0.2.1") as cluster:
            yield cluster.start_broker()

    def inside(self, board):
        return ["ip", "netns", "exec", self._name(board)]

    def cut(self, board):
        run(*self.inside(board), "nft", "-f", "-", input=_DROP_ALL)

    def mend(self, board):
        run(*self.inside(board), "nft", "delete", "table", "inet", "cut")
