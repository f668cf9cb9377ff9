"""JSON Lines. NaN and infinity, which JSON lacks, are null."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import orjson

from edgepool.ops.rows.batch import Column
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import INDEX, SCORE
from edgepool.outputs.named import Named

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
_ROWS_AT_ONCE = 2048


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    for ids, batch in pieces:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            entries = _entries(form, Named(ids[part], batch.part(part.start, part.stop)))
            file.writelines(orjson.dumps(entry, option=_OPTIONS) for entry in entries)


def _entries(form: ResultForm, piece: Named) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [{"id": id} for id in piece.ids]
    if form.top:
        for entry, top in zip(entries, _tops(form, piece), strict=True):
            entry["top"] = top
    for name in form.plain_names:
        for entry, value in zip(entries, _values(piece.batch.columns[name]), strict=True):
            entry.setdefault("outputs", {})[name] = value
    return entries


def _tops(form: ResultForm, piece: Named) -> Iterator[list[dict[str, Any]]]:
    index, scores = (np.asarray(piece.batch.columns[name]) for name in (INDEX, SCORE))
    for row in zip(index.tolist(), form.labels_of(index), scores, strict=True):
        yield [{"index": i, "label": label, "score": x} for i, label, x in zip(*row, strict=True)]


def _values(column: Column) -> Sequence[Any] | Any:
    """orjson takes NumPy's scalars and dense arrays, but no array without axes."""
    if isinstance(column, np.ndarray):
        return np.ascontiguousarray(column)
    return [np.asarray(row, order="C")[()] for row in column]
