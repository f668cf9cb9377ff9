"""A link's connections: they are used again, but never once they are closed or after a fork."""

import multiprocessing

import pytest

from edgepool.scheduler.errors import RedisFault


def test_a_connection_is_kept_until_redis_closes_it_or_the_process_forks(cluster):
    link = cluster.pool.link
    first = link.command("CLIENT", "ID")
    with pytest.raises(RedisFault):
        link.exchange([("UNKNOWN",), ("ECHO", "unread")])
    assert link.command("CLIENT", "ID") == first

    forking = multiprocessing.get_context("fork")
    seen = forking.SimpleQueue()
    child = forking.Process(target=lambda: seen.put(link.command("CLIENT", "ID")))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert seen.get() != first == link.command("CLIENT", "ID")

    assert cluster.redis.client_kill_filter(_id=first) == 1
    assert link.command("CLIENT", "ID") > first
