"""A job's results in memory."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import INDEX, SCORE
from edgepool.outputs.npz import LABEL
from edgepool.outputs.object_columns import findings
from edgepool.outputs.records import found_in
from edgepool.scheduler.errors import RowsFailed

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept


class Results(dict[str, Array]):
    """Each output, with an entry for each record, in input order.

    `ids` has the id of each entry, and `failures` the reason for each row that failed, by its id.
    `precision` says what a job below float32 chose, and the agreement that it measured.
    `then_precision` says that of the second model.
    """

    def __init__(
        self,
        form: ResultForm,
        batch: Batch,
        ids: Iterable[str | int] | None,
        kept: "Kept | None" = None,
    ) -> None:
        shown = (*form.keys, form.finds) if form.finds else form.names
        columns = for_users(form, batch).columns
        super().__init__({x: as_array(columns[x]) if x in columns else np.empty(0) for x in shown})
        self._found = findings(form, batch) if form.finds else None
        if form.labels and form.top and INDEX in columns:
            self[LABEL] = form.label_array(self[INDEX])
        self.precision = form.precision
        self.then_precision = form.then.precision if form.then else None
        self._kept = own = kept and kept.of(batch.rows)
        self.update({x: own.column(x).to_numpy() for x in own.names} if own else {})
        self._form, self._failed = form, dict(sorted(batch.failures.items()))
        names = None if ids is None else list(ids)
        self.ids: list[str | int] = [names[x] for x in batch.rows] if names else batch.rows.tolist()
        self.failures: dict[str | int, str] = {}
        for row, why in self._failed.items():  # Several rows of a video share its id.
            id = names[row] if names else row
            self.failures[id] = f"{self.failures[id]} {why}" if id in self.failures else why

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each record. The best classes are columns, as in a .csv.

        As there, objects or a segmentation's classes have a row each.
        """
        import pandas

        form, columns = self._form, dict[str, Any](id=self.ids)
        if kept := self._kept:
            columns |= {name: _as_series(kept.column(name)) for name in kept.names}
        columns |= {name: self[name] for name in form.keys}
        if found := self._found:
            owners = pandas.DataFrame(columns).iloc[np.repeat(range(len(self.ids)), found.counts)]
            own = found.columns() | {"label": found.lists()["label"]}
            frame = owners.reset_index(drop=True).assign(**own)
            if not (form.then and found.then):
                return frame
            second = Results(form.then, found.then.batch, None).to_pandas().drop(columns="id")
            return frame.join(second.rename(columns={name: f"output_{name}" for name in frame}))
        for rank in range(self[INDEX].shape[1] if form.top and self[INDEX].ndim > 1 else 0):
            labels = self[LABEL][:, rank] if LABEL in self else None
            top = {"index": self[INDEX][:, rank], "label": labels, "score": self[SCORE][:, rank]}
            columns |= {f"{field}_{rank + 1}": values for field, values in top.items()}
        for name in form.plain_names:
            is_single = self[name].size == len(self.ids)
            values = self[name].reshape(-1) if is_single else list(self[name])
            columns[f"output_{name}" if name in columns else name] = values
        return pandas.DataFrame(columns)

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


def _as_series(cells: Any) -> Any:
    """Integers with gaps get a type of pandas' own, since floats would round long ones."""
    kind = str(cells.type)
    if not (cells.null_count and kind.startswith(("int", "uint"))):
        return cells.to_pandas()
    nullable = kind.replace("uint", "UInt").replace("int", "Int")
    return cells.to_pandas(integer_object_nulls=True).astype(nullable)


class MemorySink:
    def __init__(self, form: ResultForm) -> None:
        self._form = form
        self._batches = [Batch(np.empty(0, np.int64), {})]

    def keep(self, batch: Batch) -> int:
        self._batches.append(self._form.visible(batch))
        return len(batch) + len(batch.failures)

    def results(self, ids: Iterable[str | int] | None, kept: "Kept | None" = None) -> Results:
        """A row that came twice counts once."""
        joined = Batch.join(self._batches)
        rows, first = np.unique(joined.rows, return_index=True)
        if not np.array_equal(rows, joined.rows):
            joined = replace(joined.only(first), failures=joined.failures)
        return Results(self._form, self._form.flattened(joined), ids, kept)


def for_users(form: ResultForm, records: Batch) -> Batch:
    """With each record's objects or classes as a list of dicts, as in a .jsonl."""
    if not (form.finds and len(records)):
        return records
    lists = np.fromiter(found_in(form, records), object, len(records))
    return records.with_columns({**{x: records.columns[x] for x in form.keys}, form.finds: lists})


def as_array(column: Column) -> Array:
    """A column as one array, of objects if its rows differ in shape."""
    if isinstance(column, np.ndarray) or len({np.shape(row) for row in column}) == 1:
        return np.asarray(column)
    return np.fromiter(column, object, len(column))
