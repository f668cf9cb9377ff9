"""NumPy's .npz: one array for each output, and `_ids`. It loads without pickle."""

import functools
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from edgepool.ops.compiler.tensor import Array, DType
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.ops.rows.top_k import INDEX
from edgepool.outputs.named import Named
from edgepool.outputs.object_columns import Findings, findings

IDS, LABEL = "_ids", "top_label"


def write(file: BinaryIO, form: ResultForm, pieces: Iterable[Named]) -> None:
    """A zip holds one array after another, so `pieces` is gone through once for each."""
    count, width = 0, 0
    kept_types: dict[str, DType] = {}
    for ids, batch, kept in pieces:
        for name, dtype in ((x, kept.array(x).dtype) for x in kept.names) if kept else ():
            kept_types[name] = np.result_type(dtype, kept_types.get(name, dtype))
        count += len(batch)
        if set(map(type, ids)) != {int}:
            width = max(width, 1, *(len(str(id)) for id in ids))
    id_type = np.dtype(f"U{width}" if width else np.int64)
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, rows: Callable[[Named], Array]) -> None:
            _write_array(archive, name, count, map(rows, pieces))

        for name in _names(form):
            add(name, functools.partial(_column, form, name))
        if form.finds:
            _write_findings(archive, form, pieces, count)
        for name, dtype in kept_types.items():
            add(name, functools.partial(_kept, name, dtype))
        add(IDS, lambda piece: np.array(piece.ids, id_type))


def _names(form: ResultForm) -> tuple[str, ...]:
    return form.keys if form.finds else (*form.names, *[LABEL] * bool(form.labels))


def _column(form: ResultForm, name: str, piece: Named) -> Array:
    if name == LABEL and form.labels:
        return form.label_array(np.asarray(piece.batch.columns[INDEX]))
    return np.asarray(piece.batch.columns[name])


def _write_findings(
    archive: zipfile.ZipFile, form: ResultForm, pieces: Iterable[Named], count: int
) -> None:
    """The findings of all records are in one run, and `count` says how many each record has."""
    prefix = "object_" if form.finds == "objects" else "class_"

    def each() -> Iterator[Findings]:
        return (findings(form, piece.batch) for piece in pieces)

    total = sum(int(found.counts.sum()) for found in each())
    _write_array(archive, f"{prefix}count", count, (found.counts for found in each()))
    own = findings(form, Batch(np.empty(0), {})).fields
    for name in own:
        _write_array(archive, prefix + name, total, (found.fields[name] for found in each()))
    if second := form.then:
        for name in _names(second):
            having = (x.then for x in each() if x.then and (x.counts.any() or not total))
            parts = (_column(second, name, piece) for piece in having)
            stored = f"output_{name}" if name in (*own, "count") else name
            _write_array(archive, prefix + stored, total, parts)


def _kept(name: str, dtype: DType, piece: Named) -> Array:
    assert piece.kept is not None
    return np.asarray(piece.kept.array(name), dtype)


def _write_array(archive: zipfile.ZipFile, name: str, count: int, parts: Iterator[Array]) -> None:
    first = next(parts, np.empty(0, np.float32))
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        member.write(first.tobytes())
        for part in parts:
            member.write(part.tobytes())
