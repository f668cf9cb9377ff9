import pytest

from tests.support.cluster import Cluster, wait_for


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
