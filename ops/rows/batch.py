"""Batches of rows, and the row steps that work on them before and after a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Protocol

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.immutable import immutable
from edgepool.ops.runtime.columns import Column as Column
from edgepool.ops.runtime.columns import joined_rows, take
from edgepool.ops.wire import travels

PASSING = "_passing."
"""Starts the name of a column that passes by every graph, until a later step takes it."""


@travels
@immutable(eq=False)
class Batch:
    """Some rows of a job. `rows` holds the number in the job of each entry of the columns.

    A row that fails leaves `rows` and the columns, and stays in `failures` with its reason.
    """

    rows: Array
    columns: Mapping[str, Column]
    failures: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        """The size of the arrays, bytes and text in the columns."""
        return sum(_column_bytes(column) for column in self.columns.values())

    def part(self, start: int, stop: int) -> Batch:
        """A run of entries, without a copy and without the failures."""
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Batch(self.rows[start:stop], columns)

    def with_columns(self, columns: Mapping[str, Column]) -> Batch:
        return replace(self, columns=columns)

    def without(self, *names: str) -> dict[str, Column]:
        """The other columns."""
        return {name: column for name, column in self.columns.items() if name not in names}

    def only(self, positions: Sequence[int] | Array) -> Batch:
        """The entries at some positions, without the failures."""
        columns = {name: take(column, positions) for name, column in self.columns.items()}
        return Batch(self.rows[np.asarray(positions, np.intp)], columns)

    def only_failures(self) -> Batch:
        """What `part` and `only` leave out, to join with the results of the parts."""
        return Batch(self.rows[:0], {}, self.failures)

    def failing(self, reasons: Mapping[int, str]) -> Batch:
        """A copy in which the entries at the given positions have failed, for the given reasons."""
        if not reasons:
            return self
        kept = self.only([position for position in range(len(self)) if position not in reasons])
        failed = {int(self.rows[position]): reason for position, reason in reasons.items()}
        return replace(kept, failures={**self.failures, **failed})

    @staticmethod
    def join(batches: Sequence[Batch]) -> Batch:
        """Concatenates batches. A batch whose rows have all failed may lack the columns."""
        live = [batch for batch in batches if len(batch)]
        names = live[0].columns if live else ()
        return Batch(
            np.concatenate([batch.rows for batch in batches]),
            {name: joined_rows([batch.columns[name] for batch in live]) for name in names},
            {row: reason for batch in batches for row, reason in batch.failures.items()},
        )


class RowStep(Protocol):
    """Work on each row before or after the graph, such as decoding. A descriptor that travels.

    A step that spends long without the GIL sets `is_slow = True`, and then runs on several threads.
    """

    def apply(self, batch: Batch) -> Batch:
        """Transforms a batch, which has at least one row."""


def in_halves(
    work: Callable[[Batch], Batch],
    batch: Batch,
    errors: tuple[type[Exception], ...],
    reason: Callable[[Exception], str] = str,
) -> Batch:
    """Halves a batch on which `work` raises one of `errors`, until a row fails alone."""
    try:
        return work(batch)
    except errors as error:  # Leaving this block frees what the attempt held.
        if len(batch) == 1:
            return batch.failing({0: reason(error)})
    halves = batch.part(0, len(batch) // 2), batch.part(len(batch) // 2, len(batch))
    done = [in_halves(work, half, errors, reason) for half in halves]
    return Batch.join([*done, batch.only_failures()])


def _column_bytes(column: Any) -> int:
    """Also takes a column's entries, since those of parents are columns themselves."""
    if isinstance(column, np.ndarray | np.generic):
        return column.nbytes
    if isinstance(column, dict):
        column = column.values()
    return len(column) if isinstance(column, bytes | str) else sum(map(_column_bytes, column))
