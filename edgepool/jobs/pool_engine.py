"""The engine behind `edgepool run --pool` and `--workers`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from edgepool.options import JobOptions
from edgepool.worker.private.pool import PrivatePool, checked_count

if TYPE_CHECKING:
    from edgepool.jobs.run import PoolRun
    from edgepool.jobs.work import Work
    from edgepool.ops.compiler.tensor import Array
    from edgepool.scheduler.broker.link import Link


class PoolEngine:
    def __init__(self, link: Link, private: PrivatePool | None) -> None:
        self._link, self._private = link, private

    def start(self, work: Work, skip: Array | None, key: str) -> PoolRun:
        """`key` names the destination, so that the same command finds its abandoned run."""
        from edgepool.jobs.run import PoolRun

        if self._private:
            self._private.wait_until_ready()
        return PoolRun(self._link, work, skip, key, is_private=self._private is not None)


@contextmanager
def open_engine(url: str | None, workers: int | None, options: JobOptions) -> Iterator[PoolEngine]:
    """A private pool of `workers`, which boots in the background, or else the pool at `url`."""
    if workers is None:
        from edgepool.scheduler.broker.connecting import connect

        with closing(connect(url)) as link:
            yield PoolEngine(link, None)
        return
    backends = [options.backends] * checked_count(workers)
    with closing(PrivatePool(backends, options.threads)) as private:
        from edgepool.scheduler.broker.address import Address
        from edgepool.scheduler.broker.link import Link

        with closing(Link(Address.of(private.url))) as link:
            yield PoolEngine(link, private)
