"""What a job does to each row, and the form of its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.schema import decode
from edgepool.ops.immutable import immutable
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.rows.batch import Batch, RowStep
from edgepool.ops.rows.children import KEY, Splitter, flattened
from edgepool.ops.rows.findings import FOUND, SIZE, THEN, Finds
from edgepool.ops.rows.stage import Stage
from edgepool.ops.rows.state import state_names
from edgepool.ops.rows.top_k import INDEX, SCORE
from edgepool.ops.runtime.survey import Survey
from edgepool.ops.wire import travels


@travels
@immutable
class ResultForm:
    """`names` are the columns of a finished batch. With `top`, two of them are the best classes.

    If each row gives many records, `keys` are the columns that tell them apart, such as `frame`.
    `count` is the number of rows of a submitted job, which keeps its form in the pool.
    """

    names: tuple[str, ...]
    top: bool = False
    labels: tuple[str, ...] | None = None
    count: int = 0
    keys: tuple[str, ...] = ()
    vocabularies: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """The columns that hold codes, with the text of each code."""
    finds: Finds | None = None
    then: ResultForm | None = None
    """The form of a second model's results for each object."""
    pictures: tuple[tuple[str, str], ...] = ()
    """The columns that hold pictures, with the folder that each is saved in."""
    precision: PrecisionReport | None = None
    entries: tuple[tuple[str, str, tuple[int, ...]], ...] = ()
    """A second model's columns, each with the type and shape of an entry."""

    @property
    def precisions(self) -> dict[str, dict[str, Any]]:
        """For a summary: the report of each model that was asked to run below float32."""
        reports = {"precision": self.precision, "then_precision": self.then and self.then.precision}
        return {key: asdict(report) for key, report in reports.items() if report}

    @property
    def plain_names(self) -> tuple[str, ...]:
        special = (*self.keys, *((INDEX, SCORE) if self.top else ()))
        special += (FOUND, SIZE, THEN) if self.finds else ()
        return tuple(name for name in self.names if name not in special)

    def visible(self, batch: Batch) -> Batch:
        """With the result's columns only, in their order, and with text in place of codes."""
        columns = dict(batch.columns)
        for name, vocabulary in self.vocabularies if len(batch) else ():
            if (codes := np.asarray(columns[name])).dtype.kind != "U":  # A journal's are text.
                columns[name] = decode(vocabulary, codes)
        if self.keys:  # Parents with no children have no columns of theirs.
            columns = dict.fromkeys(self.names, [[]] * len(batch)) | {
                name.removeprefix(KEY): column for name, column in columns.items()
            }
        names = (*self.names, *state_names(columns))  # A journal keeps state, to resume from it.
        return batch.with_columns({name: columns[name] for name in names if len(batch)})

    def without_rows(self) -> Batch:
        """The visible columns that `entries` describes, with no entry."""
        columns = {name: np.zeros((1, *shape), dtype) for name, dtype, shape in self.entries}
        return self.visible(Batch(np.arange(1), columns)).part(0, 0)

    def flattened(self, visible: Batch) -> Batch:
        """With an entry for each record."""
        return flattened(visible, self.names) if self.keys else visible

    def labels_of(self, index: Array) -> list[list[str | None]]:
        return [list(map(self.label_of, row)) for row in index.tolist()]

    def label_of(self, index: int) -> str | None:
        return self.labels[index] if self.labels and 0 <= index < len(self.labels) else None

    def label_array(self, index: Array) -> Array:
        """A class without a name, or one that was dropped, has an empty one."""
        names = np.array([*(self.labels or ()), ""])
        return np.asarray(names[index.clip(-1, len(names) - 1)])


@immutable(eq=False)
class RowPipeline:
    """A model with a job's options resolved. It knows no rows, so it serves any number of jobs.

    `splitter` and `before` belong to the first stage, and `after` to this model's last. `survey`
    is of one row. `result_bytes` is the size of a row's result, where `after` changes it.
    """

    name: str
    graph: FrozenGraph
    survey: Survey
    before: tuple[RowStep, ...]
    after: tuple[RowStep, ...]
    form: ResultForm
    result_bytes: int | None = None
    splitter: Splitter | None = None
    then: Then | None = None

    @property
    def last_steps(self) -> tuple[RowStep, ...]:
        return (self.then.pipeline if self.then else self).after

    def joined(self, own: Sequence[Stage], second: Sequence[Stage]) -> list[Stage]:
        """The stages of both models, with the steps that come between the two."""
        if not self.then:
            return list(own)
        first, *rest = (replace(stage, within=THEN) for stage in second)
        meeting = (
            replace(own[-1], after=self.after),
            replace(first, before=self.then.pipeline.before),
        )
        return [*own[:-1], *meeting, *rest]


class Then(NamedTuple):
    """A second model, which runs on each object. `row_bytes` of a row come to it from the first.

    It may have `backends` and `tags` of its own.
    """

    pipeline: RowPipeline
    row_bytes: int
    backends: tuple[str, ...] | None
    tags: tuple[str, ...]
