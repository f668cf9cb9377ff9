"""The engine that runs a job on a pool. It imports late, so a private pool boots meanwhile."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from edgepool.ops.errors import InputError
from edgepool.worker.private.pool import PrivatePool, checked_count

if TYPE_CHECKING:
    from edgepool.ops.compiler.tensor import Array
    from edgepool.scheduler.broker.link import Link
    from edgepool.scheduler.client.request import JobRequest
    from edgepool.scheduler.client.run import PoolRun
    from edgepool.scheduler.planning.fleet import Slot


class PoolEngine:
    """A private pool ends when its engine is closed, or when nothing refers to that any more."""

    def __init__(self, link: Link, private: PrivatePool | None = None) -> None:
        self.link, self._private = link, private
        self._stop = private and weakref.finalize(self, private.close)

    @classmethod
    def at(cls, url: str | os.PathLike[str] | None) -> Self:
        from edgepool.scheduler.ledger.pool import connect

        if not isinstance(url, str | os.PathLike | None):
            raise InputError(
                f"A pool is named by its URL, or a file that holds it, not {url!r:.80}."
            )
        return cls(connect(url))

    @classmethod
    def private(
        cls,
        workers: int | Sequence[Sequence[str] | None],
        backends: Sequence[str] | None = None,
        threads: int | None = None,
        tags: Sequence[str] = (),
        memory: int | None = None,
    ) -> Self:
        """`workers` is a count, or each one's backends. They boot in the background."""
        each = workers if isinstance(workers, Sequence) else [backends] * checked_count(workers)
        checked_count(len(each))
        pool = PrivatePool(each, threads, tags, memory)
        from edgepool.scheduler.broker.address import Address
        from edgepool.scheduler.broker.link import Link

        return cls(Link(Address.of(pool.url)), pool)

    def wait_until_ready(self) -> None:
        if self._private:
            self._private.wait_until_ready()

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> PoolRun:
        from edgepool.scheduler.client.run import PoolRun

        self.wait_until_ready()
        return PoolRun(self.link, request, skip, key, is_private=self._private is not None)

    def other_machines(self) -> Sequence[Slot] | None:
        from edgepool.scheduler.ledger.status import read_fleet

        return None if self._private else read_fleet(self.link).open

    def close(self) -> None:
        self.link.close()
        if self._stop:
            self._stop()
            self.link.retire()


class WarmPoolEngine:
    """For many small jobs with one set of options. It closes `engine` only if it `owns` that."""

    def __init__(self, engine: PoolEngine, owns: bool) -> None:
        from edgepool.scheduler.client.warm import WarmJobs

        self._engine, self._owns, self._warm = engine, owns, WarmJobs(engine.link)
        weakref.finalize(self, self._warm.ended)

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> PoolRun:
        return self._engine.start(replace(request, warm=self._warm), skip, key)

    def other_machines(self) -> Sequence[Slot] | None:
        return self._engine.other_machines()

    def close(self) -> None:
        self._warm.ended()
        if self._owns:
            self._engine.close()
