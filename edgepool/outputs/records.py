"""Results as records: the dicts that are the lines of a .jsonl file, and that a stream gives."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch, Column
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import DROPPED, INDEX, SCORE
from edgepool.outputs.named import Named
from edgepool.outputs.object_columns import findings

_ROWS_AT_ONCE = 2048


def records(form: ResultForm, piece: Named) -> Iterator[dict[str, Any]]:
    for start in range(0, len(piece.batch), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        kept = piece.kept and piece.kept.part(start, stop)
        yield from _records(form, Named(piece.ids[start:stop], piece.batch.part(start, stop), kept))


def _records(form: ResultForm, piece: Named) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = [{"id": id} for id in piece.ids]
    if kept := piece.kept:
        for name in kept.names:
            for record, value in zip(found, kept.values(name), strict=True):
                record[name] = value
    for name in form.keys:
        for record, key in zip(found, np.asarray(piece.batch.columns[name]).tolist(), strict=True):
            record[name] = key
    if form.finds:
        for record, own in zip(found, found_in(form, piece.batch), strict=True):
            record[form.finds] = own
    if form.top:
        for record, top in zip(found, _tops(form, piece), strict=True):
            record["top"] = top
    for name in form.plain_names:
        for record, value in zip(found, _values(piece.batch.columns[name]), strict=True):
            record.setdefault("outputs", {})[name] = value
    return found


def found_in(form: ResultForm, batch: Batch) -> Iterator[list[dict[str, Any]]]:
    """Each record's objects or classes."""
    found = findings(form, batch)
    fields = found.lists()
    entries = [dict(zip(fields, x, strict=True)) for x in zip(*fields.values(), strict=True)]
    for second in records(form.then, found.then) if form.then and found.then else ():
        entries[second.pop("id")].update(second)
    return _grouped(entries, found.counts)


def _tops(form: ResultForm, piece: Named) -> Iterator[list[dict[str, Any]]]:
    index, scores = (np.asarray(piece.batch.columns[name]) for name in (INDEX, SCORE))
    is_kept = index != DROPPED
    names = {i: form.label_of(i) for i in np.unique(index).tolist()}
    best = zip(index[is_kept].tolist(), scores[is_kept], strict=True)
    entries = [{"index": i, "label": names[i], "score": x} for i, x in best]
    return _grouped(entries, is_kept.sum(axis=1))


def _grouped(entries: list[dict[str, Any]], counts: Array) -> Iterator[list[dict[str, Any]]]:
    bounds = [0, *counts.cumsum().tolist()]
    return (entries[start:stop] for start, stop in itertools.pairwise(bounds))


def _values(column: Column) -> Sequence[Any] | Any:
    """orjson takes NumPy's scalars and dense arrays, but no array without axes."""
    if isinstance(column, np.ndarray):
        return column.tolist() if column.dtype.kind == "U" else np.ascontiguousarray(column)
    return [np.asarray(row, order="C")[()] for row in column]
