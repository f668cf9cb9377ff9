"""Rows that give many records: the frames of a stretch of video, or a document's passages.

Such a row is a parent. Only parents are numbered, sent, counted and retried. In a batch of parents
each entry of a column is itself a column, with an entry for each child, and `CHILDREN` counts them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from edgepool.ops.errors import RowError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.runtime.columns import Column, joined_rows

CHILDREN = "_children"
KEY = "_key."
"""Starts the name of a column that tells children apart. No step or graph sees such a column."""

_BYTES_AT_ONCE, _CHILDREN_AT_ONCE = 2**23, 64


class Splitter(Protocol):
    """Makes a parent's children, ahead of a pipeline's row steps. A descriptor that travels."""

    def children(self, parent: Mapping[str, Any]) -> Iterator[Mapping[str, Column]]:
        """Runs of children, in order and a few at a time. A `RowError` fails the parent."""


def nested_children(parent: Mapping[str, Any]) -> Iterator[Mapping[str, Column]]:
    """The children that a parent already holds."""
    for start in range(0, parent[CHILDREN], _CHILDREN_AT_ONCE):
        run = slice(start, start + _CHILDREN_AT_ONCE)
        yield {name: column[run] for name, column in parent.items() if name != CHILDREN}


def map_children(
    parents: Batch,
    split: Callable[[Mapping[str, Any]], Iterator[Mapping[str, Column]]],
    process: Callable[[Batch], Batch],
) -> Batch:
    """Processes the children in small batches, and gathers the results under their parents.

    So a stretch of video is never decoded whole. A parent fails if one of its children does.
    """
    reasons: dict[int, str] = {}
    results: list[list[Batch]] = [[] for _ in range(len(parents))]
    keys: list[list[Batch]] = [[] for _ in range(len(parents))]
    for children in _in_batches(_runs(parents, split, reasons)):
        others = dict(children.columns)
        own = {name: others.pop(name) for name in children.columns if name.startswith(KEY)}
        done = process(children.with_columns(others))
        reasons.update(done.failures)
        _deal(done, results)
        _deal(children.with_columns(own), keys)
    columns = _gathered(keys) | _gathered(results)
    columns[CHILDREN] = np.array([sum(map(len, parts)) for parts in results], np.int64)
    return parents.with_columns(columns).failing(reasons)


def map_within(batch: Batch, name: str, process: Callable[[Batch], Batch]) -> Batch:
    """Processes the children in one column, each of whose entries has their columns by name.

    The other columns stay as they are. So a photo's objects go through a second model, even if the
    photo is itself a frame of a video.
    """
    own = Batch(np.arange(len(batch)), {name: batch.columns[name]})
    done = map_children(own, lambda parent: filter(None, [parent[name]]), process)
    entries = [
        {key: column[position] for key, column in done.without(CHILDREN).items() if count}
        for position, count in enumerate(done.columns[CHILDREN])
    ]
    kept = batch.failing(done.failures)
    return kept.with_columns({**kept.columns, name: entries})


def joined_parents(batches: Sequence[Batch]) -> Batch:
    """Concatenates batches, of which those without any children lack the children's columns."""
    names = [name for batch in batches for name in batch.columns]
    return Batch.join(
        [x.with_columns({**dict.fromkeys(names, [[]] * len(x)), **x.columns}) for x in batches]
    )


def flattened(parents: Batch, names: Sequence[str]) -> Batch:
    """The children as entries, each under the number of its parent."""
    if not len(parents):
        return parents
    entries = {name: [x for x in parents.columns[name] if len(x)] for name in names}
    counts = [len(entry) for entry in parents.columns[names[0]]]
    columns = {name: joined_rows(parts) for name, parts in entries.items() if parts}
    return Batch(np.repeat(parents.rows, counts), columns, parents.failures)


def _deal(children: Batch, by_parent: list[list[Batch]]) -> None:
    starts = np.flatnonzero(np.diff(children.rows, prepend=-1)).tolist()
    for start, stop in itertools.pairwise([*starts, len(children)]):
        by_parent[children.rows[start]].append(children.part(start, stop))


def _gathered(by_parent: list[list[Batch]]) -> dict[str, Column]:
    return {
        name: [joined_rows([x.columns[name] for x in own]) if own else [] for own in by_parent]
        for name in next((own[0].columns for own in by_parent if own), ())
    }


def _runs(
    parents: Batch,
    split: Callable[[Mapping[str, Any]], Iterator[Mapping[str, Column]]],
    reasons: dict[int, str],
) -> Iterator[Batch]:
    """Children are numbered by the position of their parent."""
    for position in range(len(parents)):
        try:
            for run in split({name: column[position] for name, column in parents.columns.items()}):
                yield Batch(np.full(len(next(iter(run.values()))), position), run)
        except RowError as error:
            reasons[position] = str(error)


def _in_batches(runs: Iterator[Batch]) -> Iterator[Batch]:
    held: list[Batch] = []
    count = nbytes = 0
    for run in filter(len, runs):
        held.append(run)
        count, nbytes = count + len(run), nbytes + run.nbytes
        if nbytes >= _BYTES_AT_ONCE or count >= _CHILDREN_AT_ONCE:
            yield Batch.join(held)
            held, count, nbytes = [], 0, 0
    if held:
        yield Batch.join(held)
