"""What computes a job's batches."""

from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.scheduler.client.request import BatchSource, JobRequest

if TYPE_CHECKING:
    from edgepool.scheduler.planning.fleet import Slot


class Run(Protocol):
    def batches(self) -> Generator[Batch, None, None]:
        """Finished batches in any order, which hold each row once, as a result or a failure."""

    def summary(self) -> Mapping[str, Any]:
        """The keys `job`, `tasks` and `workers`."""


class Engine(Protocol):
    """This process, or a pool."""

    def start(
        self, request: JobRequest, skip: Array | None = None, key: tuple[str, ...] | None = None
    ) -> Run:
        """Leaves out the rows that `skip` marks. A run that resumes another has the same `key`."""

    def other_machines(self) -> "Sequence[Slot] | None":
        """The live slots of a pool, or None if all rows run on this machine."""

    def close(self) -> None: ...


def records_by_row(source: BatchSource) -> Array:
    """About how many records each row gives, which is how often the graph runs for it."""
    return np.broadcast_to(1, source.count) if source.children is None else source.children
