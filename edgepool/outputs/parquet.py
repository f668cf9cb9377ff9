"""Parquet: `id`, and a column for each output, with a level of lists for each of its axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from edgepool.ops.rows.batch import Column
from edgepool.ops.rows.findings import FOUND
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import DROPPED, INDEX, SCORE
from edgepool.outputs.named import Named
from edgepool.outputs.object_columns import Findings, findings


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    are_numbers = all(set(map(type, ids)) == {int} for ids, *_ in pieces)
    tables = (_table(form, piece, are_numbers) for piece in pieces)
    if form.then:  # A survey may not tell the types of the second model's results.
        having = (x for x in pieces if any(map(len, x.batch.columns[FOUND])))
        if (sample := next(having, None)) is not None:
            schema = _table(form, sample, are_numbers).schema
            tables = (table.cast(schema) for table in tables)
    first = next(tables, pa.table({"id": pa.array([], pa.int64())}))
    with pq.ParquetWriter(file, first.schema, use_dictionary=["id"]) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _table(form: ResultForm, piece: Named, ids_are_numbers: bool) -> Any:
    ids = piece.ids if ids_are_numbers else [str(id) for id in piece.ids]
    names, columns = ["id"], [pa.array(ids, pa.int64() if ids_are_numbers else pa.string())]
    if kept := piece.kept:
        names += kept.names
        columns += map(kept.column, kept.names)
    names += form.keys
    columns += [_flat(np.asarray(piece.batch.columns[name])) for name in form.keys]
    if form.finds:
        names.append(form.finds)
        columns.append(_found(form, findings(form, piece.batch)))
    if form.top:
        index, scores = (np.asarray(piece.batch.columns[name]) for name in (INDEX, SCORE))
        labels = pa.array(form.labels_of(index), pa.list_(pa.string())).flatten()
        fields = [pa.array(index.ravel()), labels, _flat(scores)]
        entries = pa.StructArray.from_arrays(fields, ["index", "label", "score"])
        names.append("top")
        is_kept = index != DROPPED
        columns.append(_lists(entries.filter(pa.array(is_kept.ravel())), is_kept.sum(axis=1)))
    for name in form.plain_names:
        names.append(f"output_{name}" if name in names else name)
        columns.append(_nested(piece.batch.columns[name]))
    return pa.table(columns, names)


def _found(form: ResultForm, found: Findings) -> Any:
    fields = {name: _nested(column) for name, column in found.fields.items()}
    fields["label"] = pa.array(found.lists()["label"], pa.string())
    if form.then and found.then:
        second = _table(form.then, found.then, ids_are_numbers=True).columns[1:]
        arrays = [column.combine_chunks() for column in second]
        if form.then.top:
            fields["top"] = arrays.pop(0)
        if arrays:
            fields["outputs"] = pa.StructArray.from_arrays(arrays, form.then.plain_names)
    return _lists(pa.StructArray.from_arrays(fields.values(), list(fields)), found.counts)


def _flat(array: Any) -> Any:
    """Few readers know half precision."""
    return pa.array(
        array.astype(np.float32).ravel() if array.dtype == np.float16 else array.ravel()
    )


def _nested(column: Column) -> Any:
    if isinstance(column, np.ndarray):
        values = _flat(column)
        for axis in range(column.ndim - 1, 0, -1):
            values = _lists(values, np.full(math.prod(column.shape[:axis]), column.shape[axis]))
        return values
    return pa.concat_arrays([_nested(np.asarray(row)[np.newaxis]) for row in column])


def _lists(values: Any, lengths: Sequence[int] | Any) -> Any:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)
