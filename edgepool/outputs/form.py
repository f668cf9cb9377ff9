"""What a job's results look like."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.top_k import INDEX, SCORE
from edgepool.ops.wire import travels


@travels
@dataclass(frozen=True)
class ResultForm:
    """`names` are the columns of a finished batch. With `top`, two of them are the best classes."""

    count: int
    names: tuple[str, ...]
    top: bool = False
    labels: tuple[str, ...] | None = None

    @property
    def plain_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if not (self.top and name in (INDEX, SCORE)))

    def visible(self, batch: Batch) -> Batch:
        """With the result's columns only, in their order."""
        return batch.with_columns({name: batch.columns[name] for name in self.names if len(batch)})

    def labels_of(self, index: Array) -> list[list[str | None]]:
        return [[self.labels[i] if self.labels else None for i in row] for row in index.tolist()]


class Named(NamedTuple):
    """Rows that succeeded, in input order, with their ids."""

    ids: Sequence[str | int]
    batch: Batch
