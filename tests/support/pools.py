from types import SimpleNamespace

import pytest

import edgepool
from edgepool.scheduler.broker.link import Link
from tests.support.cluster import Cluster, wait_for
from tests.support.network import Network
from tests.support.slow_link import WIFI


@pytest.fixture
def cluster(tmp_path):
    """A broker with no workers yet."""
    with Cluster(tmp_path) as started:
        yield started.start_broker()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A pool of the workers a and b, of which only b is tagged `camera`. Tests do them no harm."""
    with Cluster(tmp_path_factory.mktemp("pair")) as started:
        started.start_broker()
        started.worker("b", "--tag", "camera", wait=False)
        started.workers("a")
        wait_for(lambda: started.names() == ["a", "b"])
        yield started


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A network whose hub has a pool of one worker, and whose board `far` is on a slow link."""
    with (
        Network(far=WIFI) as network,
        network.cluster(tmp_path_factory.mktemp("site")) as cluster,
    ):
        cluster.worker("w")
        yield SimpleNamespace(network=network, cluster=cluster)


@pytest.fixture
def far(site):
    """The pool, as a client behind the link has it."""
    network, cluster = site.network, site.cluster
    network.links["far"].set(WIFI)
    with network.visiting("far"), edgepool.Pool(cluster.url) as pool:
        yield pool
    assert cluster.leftovers() == []


class Trips(list):
    def naming(self, word):
        """Those with the word in a command, or in the requests that one packs for the script."""

        def has_word(command):
            return word in command or (command[0] == "EVALSHA" and word.encode() in command[6])

        return [trip for trip in self if any(map(has_word, trip))]


@pytest.fixture
def trips(monkeypatch):
    """The commands of each round trip."""
    made, exchange = Trips(), Link.exchange

    def counted(link, commands, *rest):
        made.append(commands)
        return exchange(link, commands, *rest)

    monkeypatch.setattr(Link, "exchange", counted)
    return made
