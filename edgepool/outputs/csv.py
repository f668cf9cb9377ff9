"""CSV for spreadsheets, with a column for each value."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import orjson

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import DROPPED, INDEX, SCORE
from edgepool.outputs.named import Named
from edgepool.outputs.object_columns import Findings, findings

_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n]")
_PLAIN_INTEGER = re.compile(r"-?\d+")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    if form.finds:
        _write_findings(file, form, pieces)
        return
    has_header = False
    for piece in pieces:
        if not has_header:
            file.write(b",".join(map(_text, _header(form, piece))) + b"\r\n")
            has_header = True
        rows = zip(*_columns(form, piece), strict=True)
        file.writelines(b",".join(row) + b"\r\n" for row in rows)
    if not has_header:
        file.write(b"id\r\n")


def _write_findings(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    """A line for each object or class, so a record without any has none."""

    def write_header(found: Findings) -> None:
        own = ["id", *form.keys, *found.columns()]
        second = list(_header(form.then, found.then))[1:] if form.then and found.then else []
        names = own + [f"output_{name}" if name in own else name for name in second]
        file.write(b",".join(map(_text, names)) + b"\r\n")

    has_header = False
    for ids, batch, _ in pieces:
        found = findings(form, batch)
        if not len(owners := np.repeat(np.arange(len(batch)), found.counts)):
            continue
        cells = [_ids([ids[owner] for owner in owners.tolist()])]
        cells += (_numbers(np.asarray(batch.columns[name])[owners]) for name in form.keys)
        cells += map(_numbers, found.columns().values())
        if form.then and found.then:
            cells += map(list, itertools.islice(_columns(form.then, found.then), 1, None))
        if not has_header:
            write_header(found)
            has_header = True
        file.writelines(b",".join(row) + b"\r\n" for row in zip(*cells, strict=True))
    if not has_header:
        write_header(findings(form, Batch(np.empty(0), {})))


def _header(form: ResultForm, piece: Named) -> Iterator[str]:
    yield from ("id", *(piece.kept.names if piece.kept else ()), *form.keys)
    for rank in range(1, _width(piece, INDEX) + 1) if form.top else ():
        yield from (f"{field}_{rank}" for field in ("index", "label", "score"))
    for name in form.plain_names:
        size = _width(piece, name)
        if size == 1 and name == "id":
            name = "output_id"
        yield from [name] if size == 1 else (f"{name}_{place}" for place in range(size))


def _width(piece: Named, name: str) -> int:
    return math.prod(np.shape(piece.batch.columns[name][:1])[1:])


def _columns(form: ResultForm, piece: Named) -> Iterator[Sequence[bytes]]:
    columns = {name: np.asarray(column) for name, column in piece.batch.columns.items()}
    yield _ids(piece.ids)
    if kept := piece.kept:
        for name in kept.names:
            texts = kept.texts(name)
            yield [(x or "").encode() for x in texts] if kept.is_number(name) else _texts(texts)
    yield from (_numbers(columns[name]) for name in form.keys)
    if form.top:
        labels = form.labels_of(columns[INDEX].T)
        for index, names, scores in zip(columns[INDEX].T, labels, columns[SCORE].T, strict=True):
            cells = _numbers(index), _texts(names), _numbers(scores)
            for place in np.flatnonzero(index == DROPPED):
                cells[0][place] = cells[2][place] = b""
            yield from cells
    yield from (_numbers(columns[name]) for name in form.plain_names if columns[name].size)


def _ids(ids: Iterable[str | int]) -> list[bytes]:
    return [b"%d" % id if isinstance(id, int) else _text(id) for id in ids]


def _texts(texts: Sequence[str | None]) -> list[bytes]:
    """Labels and categories repeat, so each is escaped once."""
    escaped = {text: _text(text or "") for text in set(texts)}
    return [escaped[text] for text in texts]


def _text(text: str) -> bytes:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    if _FORMULA.match(text) and not _PLAIN_INTEGER.fullmatch(text):
        text = "'" + text
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def _numbers(column: Array) -> list[bytes]:
    """Each row's values, joined by commas. A JSON array is that, and orjson writes it fastest."""
    rows = np.ascontiguousarray(column.reshape(len(column), -1))
    if rows.dtype.kind == "U":
        return [b",".join(cells) for cells in zip(*map(_texts, rows.T.tolist()), strict=True)]
    joined = orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].split(b"],[")
    for position in np.flatnonzero(~np.isfinite(rows).all(axis=1)):
        joined[position] = ",".join(map(str, rows[position])).encode()
    return joined
