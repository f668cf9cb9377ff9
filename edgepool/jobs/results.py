"""A job's results in memory."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.scheduler.errors import RowsFailed


class Results(dict[str, Array]):
    """Each output, with an entry for each row that succeeded, in input order.

    `ids` names those rows, and `failures` has the reason for each of the others by its id.
    """

    def __init__(
        self,
        outputs: Mapping[str, Array],
        rows: Array,
        failed: Mapping[int, str],
        ids: Iterable[str | int] | None,
    ) -> None:
        super().__init__(outputs)
        names = range(len(rows) + len(failed)) if ids is None else list(ids)
        self.ids: list[str | int] = rows.tolist() if ids is None else [names[row] for row in rows]
        self.failures: dict[str | int, str] = {names[row]: why for row, why in failed.items()}
        self._failed = dict(failed)

    def checked(self, partial: bool) -> "Results":
        """Failed rows are an error, since the outputs no longer line up with the inputs."""
        if self._failed and not partial:
            id, why = next(iter(self.failures.items()))
            raise RowsFailed(
                f"{len(self._failed)} of the rows failed, first row {id}: {why.rstrip('.')}. "
                "Pass partial=True for the outputs of the others.",
                self._failed,
            )
        return self


class MemorySink:
    def __init__(self, form: ResultForm) -> None:
        self._form = form
        self._batches = [Batch(np.empty(0, np.int64), {})]

    def keep(self, batch: Batch) -> int:
        self._batches.append(self._form.visible(batch))
        return len(batch) + len(batch.failures)

    def results(self, ids: Iterable[str | int] | None) -> Results:
        """A row that came twice counts once."""
        joined = Batch.join(self._batches)
        rows, first = np.unique(joined.rows, return_index=True)
        columns = (joined if np.array_equal(rows, joined.rows) else joined.only(first)).columns
        names = self._form.names
        outputs = {name: as_array(columns[name]) if len(rows) else np.empty(0) for name in names}
        return Results(outputs, rows, dict(sorted(joined.failures.items())), ids)


def as_array(column: Column) -> Array:
    """A column as one array, of objects if its rows differ in shape."""
    if isinstance(column, np.ndarray) or len({np.shape(row) for row in column}) == 1:
        return np.asarray(column)
    return np.fromiter(column, object, len(column))
