"""The objects or classes of many records as flat columns, which every format builds on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.findings import FOUND, THEN
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.named import Named

_BOX_SIDES = ("left", "top", "right", "bottom")


class Findings(NamedTuple):
    """`counts` has an entry for each record. The others have one for each finding.

    `then` has a second model's results.
    """

    counts: Array
    fields: Mapping[str, Array]
    then: Named | None

    def lists(self) -> dict[str, list[Any]]:
        """The fields as plain values, with None for a label that is not known."""
        lists = {name: column.tolist() for name, column in self.fields.items()}
        return lists | {"label": [label or None for label in lists["label"]]}

    def columns(self) -> dict[str, Array]:
        """The fields with one value in each cell, as a table has them."""
        columns = dict(self.fields)
        if "box" in columns:
            columns |= zip(_BOX_SIDES, columns.pop("box").T, strict=True)
        return columns


def findings(form: ResultForm, batch: Batch) -> Findings:
    """Numbers are rounded to the digits that mean something, and are the same in every format."""
    found = batch.columns[FOUND] if len(batch) else []
    lines = np.concatenate([np.empty((0, 6 if form.finds == "objects" else 2)), *found])
    index = lines[:, 0].astype(np.int64)
    fields = {"index": index, "label": form.label_array(index)}
    if form.finds == "objects":
        fields |= {"score": lines[:, 1].round(6), "box": lines[:, 2:].round(2)}
    else:
        fields["share"] = lines[:, 1].round(9)
    then = None
    if form.then and len(lines):
        entries = zip(found, batch.columns[THEN], strict=True)
        joined = Batch.join([Batch(np.arange(len(own)), columns) for own, columns in entries])
        then = Named(range(len(lines)), form.then.visible(joined))
    elif form.then and form.then.entries:
        then = Named(range(0), form.then.without_rows())
    return Findings(np.array(list(map(len, found)), np.int64), fields, then)
