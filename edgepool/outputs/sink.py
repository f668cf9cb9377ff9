"""Keeps a job's rows in a journal as they finish, and then publishes the output from it."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import Error, InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs.journal import DONE, FAILED, MISSING, Journal
from edgepool.outputs.target import Ids, Target

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept


class FileSink:
    """The only writer of its target, since it holds the lock on the journal's file."""

    def __init__(self, target: Target, form: ResultForm, files: contextlib.ExitStack) -> None:
        self.target, self._form, self._files = target, form, files
        self.journal = self._locked(target.journal)
        self.journal.load()
        self._is_wanted_later: bool | None = None

    def restart(self, count: int, overwrite: bool, why: str, **header: object) -> None:
        """Empties the journal. `why` says what keeps an interrupted run's rows from being used."""
        if self.journal.is_unfinished and not overwrite:
            raise InputError(
                f"An interrupted run saved {self.journal.count(DONE)} rows for {self.target.path}, "
                f"but {why}. Run it as it was to resume, or give --overwrite to start again."
            )
        with self.target.writing():
            self.journal.restart(count, **header)

    @contextlib.contextmanager
    def rewriting(self, count: int, **header: object) -> Iterator[Journal]:
        """A new journal, which takes the place of the old one once it has been filled."""
        path = self.target.beside("resume.new")
        new = self._locked(path)
        try:
            with self.target.writing():
                new.restart(count, **header)
                yield new
                new.sync()
                path.replace(self.target.journal)
        finally:
            path.unlink(missing_ok=True)
        self.journal = new

    def keep(self, batch: Batch) -> int:
        self.target.admit(self._form.flattened(batch := self._form.visible(batch)))
        with self.target.writing():
            return self.journal.append(batch)

    def publish(
        self,
        ids: Ids,
        stamps: Callable[[], Array] | None = None,
        for_updates: bool = False,
        kept: "Kept | None" = None,
    ) -> None:
        """With `stamps`, the journal stays if rows failed or it is `for_updates`."""
        journal = self.journal
        if missing := journal.count(MISSING):
            raise Error(f"The job ended without {missing} of its rows, so no output was written.")
        is_wanted = for_updates or journal.count(FAILED) > 0
        if stamps and is_wanted and journal.stamps is None:
            found = stamps()
            with self.target.writing():
                journal.keep_stamps(found, ids(), kept)
        self.target.publish(journal, self._form, ids, kept)
        if is_wanted:
            with self.target.writing():
                journal.mark_published(for_updates)
        self._is_wanted_later = is_wanted

    @property
    def is_journal_needed(self) -> bool:
        """Whether it can spare a later run some work."""
        journal = self.journal
        if "recipe" not in journal.header:
            return False
        if self._is_wanted_later is not None:
            return self._is_wanted_later
        return journal.count(DONE) > 0 or journal.stamps is not None

    def _locked(self, path: Path) -> Journal:
        with self.target.writing():
            file: BinaryIO = self._files.enter_context(
                open(path, "r+b", buffering=0, opener=_creating)  # noqa: SIM115
            )
        # The writer before may have removed or replaced the file just as this one opened it.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return Journal(file)
        raise InputError(f"Another run is writing {self.target.path}. Let it finish.")


@contextlib.contextmanager
def file_sink(target: Target, form: ResultForm) -> Iterator[FileSink]:
    with contextlib.ExitStack() as files:
        sink = FileSink(target, form, files)
        try:
            target.check_free()  # The writer before may have finished since the first look.
            yield sink
        finally:
            if not sink.is_journal_needed:
                target.journal.unlink(missing_ok=True)


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)
