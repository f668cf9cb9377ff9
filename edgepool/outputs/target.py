"""An output file, which appears only when whole, and the files that go with it."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import orjson

from edgepool.ops.compiler.tensor import Shape
from edgepool.ops.errors import Error, InputError
from edgepool.ops.files import atomic_write
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.findings import FOUND, THEN
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.journal import FAILED, Journal
from edgepool.outputs.named import Named

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept

Ids: TypeAlias = Callable[[], Iterable[str | int] | None]
_COCO = ".coco.json"
_FORMATS = (".jsonl", ".npz", ".csv", ".parquet", _COCO)
_ANY_SHAPE = (".jsonl", ".parquet", _COCO)


class Target:
    def __init__(self, path: Path, replaces: bool) -> None:
        """Refuses a path that cannot be written, or that exists unless it `replaces` that."""
        self.path, self._suffix = path, path.suffix.lower()
        if path.name.lower().endswith(_COCO):
            self._suffix = _COCO
        if self._suffix not in _FORMATS:
            raise InputError(f"The output's name must end in one of {', '.join(_FORMATS)}: {path}")
        self._writer = importlib.import_module(
            f"edgepool.outputs{self._suffix.removesuffix('.json')}"
        )
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Give a file's name.")
        if not path.parent.is_dir():
            raise InputError(f"There is no folder {path.parent} for the output. Make it first.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"Cannot write in the folder {path.parent}. Choose another output.")
        self._replaces = replaces
        self._shapes: dict[str, Shape] = {}
        self.check_free()

    def check_free(self) -> None:
        if os.path.lexists(self.path) and not self._replaces:
            raise InputError(
                f"{self.path} exists. Give --overwrite to replace it, or another name."
            )

    def check_holds(self, form: ResultForm) -> None:
        if self._suffix == _COCO and form.finds != "objects":
            raise InputError(f"A {_COCO} file holds objects. Add --detect, or write .jsonl.")

    def check_apart(self, read: Iterable[str | Path], trace: str | None) -> None:
        """Refuses a job that would write over a file that it reads, or twice to one file."""
        written = self.path, self.errors, self.journal
        if trace and os.path.realpath(trace) in map(os.path.realpath, written):
            raise InputError(f"The output needs the file {trace}. Give --trace another name.")
        for path, other in itertools.product(filter(os.path.exists, written), read):
            if os.path.exists(other) and path.samefile(other):
                raise InputError(f"{path} is also an input of this job. Choose another output.")

    @property
    def journal(self) -> Path:
        return self.beside("resume")

    @property
    def errors(self) -> Path:
        return self.beside("errors.jsonl")

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{suffix}")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a disk that is full or gone."""
        try:
            yield
        except OSError as error:
            raise Error(
                f"Cannot write {self.path}: {error.strerror or error}. The finished rows are kept. "
                "Make room on the disk, and run the same command to go on."
            ) from None

    def admit(self, batch: Batch) -> None:
        """Raises at the first row that the format cannot hold, not when all work is done."""
        if self._suffix in _ANY_SHAPE:
            return
        for columns in batch.columns.get(THEN, ()):
            self.admit(Batch(batch.rows, columns))
        for name, column in batch.without(FOUND, THEN).items():
            for row in column[:1] if isinstance(column, np.ndarray) else column:
                if (usual := self._shapes.setdefault(name, np.shape(row))) != np.shape(row):
                    raise Error(
                        f"The output {name!r} is {list(usual)} for one row and "
                        f"{list(np.shape(row))} for another, which {self._suffix} cannot hold. "
                        "Write .jsonl or .parquet; for text, --embed gives one vector a row."
                    )

    def publish(self, journal: Journal, form: ResultForm, ids: Ids, kept: "Kept | None") -> int:
        """Counts the records. The output comes last, so whoever sees it also sees its errors."""
        pieces = _Pieces(self, journal, form, ids, kept)
        with self.writing(), atomic_write(self.path, exclusive=True) as file:
            self._writer.write(file, form, pieces)
            file.flush()
            if os.path.lexists(self.path) and not self._replaces:
                raise Error(
                    f"{self.path} appeared while the job ran. Move it, or give --overwrite."
                )
            if journal.count(FAILED):
                with atomic_write(self.errors, exclusive=True) as errors:
                    errors.writelines(_error_lines(journal, ids))
            else:
                self.errors.unlink(missing_ok=True)
        return pieces.records


@dataclass
class _Pieces:
    """The rows that succeeded. They can be gone through any number of times."""

    target: Target
    journal: Journal
    form: ResultForm
    ids: Ids
    kept: "Kept | None"
    records: int = 0

    def __iter__(self) -> Iterator[Named]:
        records = 0
        for batch, ids, _ in _with_ids(self.journal, self.ids):
            if len(flat := self.form.flattened(batch)):
                self.target.admit(flat)
                if flat is not batch:
                    ids = [ids[at] for at in np.searchsorted(batch.rows, flat.rows)]
                yield Named(ids, flat, self.kept and self.kept.of(flat.rows))
                records += len(flat)
        self.records = records


def _error_lines(journal: Journal, ids: Ids) -> Iterator[bytes]:
    for batch, _, failed in _with_ids(journal, ids):
        kept = set(batch.rows.tolist())
        for id, (row, reason) in zip(failed, batch.failures.items(), strict=True):
            if row in kept:
                reason += " The output keeps this row's earlier result."
            yield orjson.dumps({"id": id, "error": reason}, option=orjson.OPT_APPEND_NEWLINE)


def _with_ids(
    journal: Journal, ids: Ids
) -> Iterator[tuple[Batch, list[str | int], list[str | int]]]:
    """Each batch in order, with the ids of its rows and of its failures."""
    given, start = ids(), 0
    names = None if given is None else iter(given)
    for batch in journal.in_order():
        rows: list[Any] = batch.rows.tolist()
        failed: list[Any] = list(batch.failures)
        if names is not None:
            own = list(
                itertools.islice(names, max(rows[-1:] + failed, default=start - 1) + 1 - start)
            )
            rows, failed = ([own[row - start] for row in part] for part in (rows, failed))
            start += len(own)
        yield batch, rows, failed
