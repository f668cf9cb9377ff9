"""A job's finished batches, which come in any order, as a file or as arrays."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import Error
from edgepool.ops.rows.batch import Batch
from edgepool.outputs.form import ResultForm
from edgepool.outputs.journal import FAILED, MISSING, Journal
from edgepool.outputs.target import Target
from edgepool.session import as_array

__all__ = ["Collected", "ResultForm", "Tally", "collect", "save"]


class Tally(NamedTuple):
    """`rows` includes those that `failed`."""

    rows: int
    failed: int


class Collected(NamedTuple):
    """`outputs` have an entry for each of `rows`, which are those that succeeded."""

    outputs: dict[str, Array]
    rows: Array
    failures: dict[int, str]


def save(
    out: Path,
    form: ResultForm,
    ids: Iterable[str | int] | None,
    batches: Iterable[Batch],
    overwrite: bool,
) -> Tally:
    """Writes `out`, and `out`.errors.jsonl if rows failed. A row that comes twice counts once."""
    target, names = Target(out, overwrite), None if ids is None else tuple(ids)
    with tempfile.TemporaryFile(dir=out.parent, buffering=0) as file:
        journal = Journal(file)
        with target.writing():
            journal.restart(form.count)
        for batch in batches:
            keep(form.visible(batch), journal, target)
        check_whole(journal)
        target.publish(journal, form, lambda: names)
    return Tally(form.count, journal.count(FAILED))


def keep(batch: Batch, journal: Journal, target: Target) -> int:
    """Says how many of the rows were new."""
    target.admit(batch)
    with target.writing():
        return journal.append(batch)


def check_whole(journal: Journal) -> None:
    if missing := journal.count(MISSING):
        raise Error(f"The job ended without {missing} of its rows, so no output was written.")


def collect(form: ResultForm, batches: Iterable[Batch]) -> Collected:
    """An output whose shape differs between rows comes as an array of arrays."""
    joined = Batch.join([Batch(np.empty(0, np.int64), {}), *map(form.visible, batches)])
    rows, first = np.unique(joined.rows, return_index=True)
    is_in_order = np.array_equal(rows, joined.rows)
    columns = (joined if is_in_order else joined.only(first)).columns
    outputs = {name: as_array(columns[name]) if len(rows) else np.empty(0) for name in form.names}
    return Collected(outputs, rows, dict(sorted(joined.failures.items())))
