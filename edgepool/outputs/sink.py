"""Keeps a job's rows in a journal as they finish, and then publishes the output from it."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from edgepool.ops.errors import Error, InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.pipeline import ResultForm
from edgepool.outputs import past_journals
from edgepool.outputs.journal import DONE, FAILED, MISSING, Journal
from edgepool.outputs.target import Ids, Target

if TYPE_CHECKING:
    from edgepool.inputs.kept import Kept
    from edgepool.inputs.source import Source


class FileSink:
    """The only writer of its target, since it holds the lock on the journal's file."""

    def __init__(self, target: Target, form: ResultForm, files: contextlib.ExitStack) -> None:
        self.target, self.form, self._files = target, form, files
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
        self.target.admit(self.form.flattened(batch := self.form.visible(batch)))
        with self.target.writing():
            return self.journal.append(batch)

    def recall(self) -> None:
        """For an update: takes up the journal of a job that left none beside its output."""
        if not self.journal.header:
            with self.target.writing(), past_journals.stored(self.target.path) as file:
                self.journal.copy(file)

    def publish(self, ids: Ids, kept: "Kept | None") -> int:
        """Says how many records the output has."""
        if missing := self.journal.count(MISSING):
            raise Error(f"The job ended without {missing} of its rows, so no output was written.")
        past_journals.forget(self.target.path)
        return self.target.publish(self.journal, self.form, ids, kept)

    def finish(self, source: "Source", for_updates: bool) -> int:
        """Publishes a job's rows. The journal stays if some failed, or if it is `for_updates`."""
        is_wanted = for_updates or self.journal.count(FAILED) > 0
        if is_wanted:
            self._stamp(source)
        records = self.publish(source.ids, source.kept)
        self._is_wanted_later = is_wanted
        if is_wanted:
            with self.target.writing():
                self.journal.mark_published(for_updates)
        elif source.is_quick_to_stamp:
            with contextlib.suppress(OSError, Error):  # The output is whole without this.
                self._stamp(source)
                self.journal.mark_published(for_updates)
                past_journals.store(self.target.journal, self.target.path)
        return records

    def _stamp(self, source: "Source") -> None:
        if self.journal.stamps is None:
            stamps = source.stamps()
            with self.target.writing():
                self.journal.keep_stamps(stamps, source.ids(), source.kept)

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
