"""Opens an output's journal, and decides which of an earlier run's rows still hold."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edgepool.jobs.work import Work
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.outputs.journal import DONE, FAILED, Journal
from edgepool.outputs.target import Target

SUFFIX = "resume"


@contextlib.contextmanager
def saved_rows(target: Target, work: Work, overwrite: bool, retry: bool) -> Iterator[Journal]:
    """The journal is removed at the end, unless it can spare a later run some work."""
    path = target.beside(SUFFIX)
    with contextlib.ExitStack() as files:
        with target.writing():
            journal = Journal(files.enter_context(_locked(path, target)))
        journal.load()
        is_needed = bool(journal.state.any())
        try:
            with target.writing():
                if retry and journal.stamps is not None:
                    journal = _without_failures(journal, work, target, files)
                else:
                    _continue(journal, work, target, overwrite, retry)
            is_needed = False
            yield journal
        except BaseException:
            if not (is_needed or journal.count(DONE)):
                path.unlink(missing_ok=True)
            raise
        if not journal.count(FAILED):
            path.unlink()


@contextlib.contextmanager
def _locked(path: Path, target: Target) -> Iterator[BinaryIO]:
    with open(path, "r+b", buffering=0, opener=_creating) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing {target.path}. Let it finish.") from None
        yield file


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _continue(journal: Journal, work: Work, target: Target, overwrite: bool, retry: bool) -> None:
    is_unfinished = journal.count(DONE) and not journal.is_published
    change = _change(journal, work)
    if is_unfinished and not change:
        journal.trim()
    elif is_unfinished and not overwrite:
        raise InputError(
            f"An interrupted run saved {journal.count(DONE)} rows for {target.path}, but {change} "
            "since. Run it as it was to resume, or give --overwrite to start again."
        )
    elif retry and target.path.exists() and not overwrite:
        raise InputError(
            f"{target.path} has no failed rows to retry, or {target.beside(SUFFIX)} was removed. "
            "To run every row again, give --overwrite."
        )
    else:
        _restart(journal, work)


def _restart(journal: Journal, work: Work) -> None:
    journal.restart(work.source.count, recipe=work.recipe, inputs=work.source.fingerprint)


def _change(journal: Journal, work: Work) -> str | None:
    if journal.header.get("recipe") != work.recipe:
        return "the model or the options have changed"
    if journal.header.get("inputs") != work.source.fingerprint:
        return "the inputs have changed"
    return None


def _without_failures(
    old: Journal, work: Work, target: Target, files: contextlib.ExitStack
) -> Journal:
    """A journal of the rows that succeeded and are unchanged, under the numbers they now have.

    So the user may mend or remove the inputs that failed.
    """
    if old.header["recipe"] != work.recipe:
        raise InputError(
            f"The model or the options have changed since {target.path} was made, so its rows "
            "cannot be kept. Run it as it was, or give --overwrite without --retry-failed."
        )
    origins = _origins(old, work.source.stamps())
    order = np.argsort(origins, kind="stable")
    origins = origins[order]
    path = target.beside(f"{SUFFIX}.new")
    new = Journal(files.enter_context(_locked(path, target)))
    try:
        _restart(new, work)
        for batch in filter(len, old.in_order()):
            first, last = np.searchsorted(origins, [batch.rows[0], batch.rows[-1] + 1])
            kept = batch.only(np.searchsorted(batch.rows, origins[first:last]))
            new.append(Batch(order[first:last], kept.columns))
        new.sync()
        path.replace(target.beside(SUFFIX))
    finally:
        path.unlink(missing_ok=True)
    return new


def _origins(old: Journal, stamps: Array) -> Array:
    """For each row, the number of a finished row with its stamp, or -1."""
    done = np.flatnonzero(old.state == DONE)
    if old.stamps is None or not len(done):
        return np.full(len(stamps), -1)
    done = done[np.argsort(old.stamps[done])]
    nearest = done[np.searchsorted(old.stamps[done], stamps).clip(max=len(done) - 1)]
    return np.where(old.stamps[nearest] == stamps, nearest, -1)
