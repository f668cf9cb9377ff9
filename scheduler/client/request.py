"""What an engine is asked to do. It is apart from the pool's code, which is slow to import."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import RowPipeline
from edgepool.scheduler.options import RunOptions

if TYPE_CHECKING:
    from edgepool.scheduler.client.warm import WarmJobs


class BatchSource(Protocol):
    """What an engine needs of a job's source."""

    count: int
    row_bytes: int
    notes: Mapping[str, int]
    children: Array | None

    def batches(self, size: Callable[[], int], skip: Array | None) -> Iterator[Batch]: ...

    def ids(self) -> Iterator[str | int] | None: ...


@immutable
class JobRequest:
    """A source's rows, and the pipeline to put them through."""

    pipeline: RowPipeline
    source: BatchSource
    options: RunOptions
    warm: "WarmJobs | None" = None
