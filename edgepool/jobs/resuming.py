"""Decides which of an earlier run's rows still hold, and takes them into this run's journal."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgepool.inputs.archives import is_archive
from edgepool.inputs.source import Source
from edgepool.inputs.walking import split_pattern
from edgepool.jobs.merging import Merge, merged
from edgepool.jobs.model import JobModel
from edgepool.jobs.opening import Opened
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.ops.rows.batch import Batch
from edgepool.ops.rows.frames import VideoFrames, as_frames
from edgepool.outputs.journal import DONE, MISSING
from edgepool.outputs.sink import FileSink


class Resumption(NamedTuple):
    """What the user allows, or asks for, when the output or its journal exists."""

    overwrite: bool = False
    retry: bool = False
    update: bool = False


def resumed_source(sink: FileSink, model: JobModel, opened: Opened, how: Resumption) -> Source:
    """Readies the sink's journal. The source that it returns numbers its rows as that does."""
    pipeline, source, paths = opened
    recipe = model.digest(pipeline)
    roots: Sequence[str] = [] if model.options.id_column else _id_roots(paths)
    journal, target, overwrite = sink.journal, sink.target, how.overwrite
    header = journal.header
    is_same_job = header.get("recipe") == recipe
    if (how.retry or how.update) and journal.stamps is not None:
        is_video = isinstance(pipeline.splitter, VideoFrames)  # It may have had only photos before.
        if is_same_job or (is_video and header["recipe"] == model.digest(model.photo_pipeline())):
            if how.retry:
                source.adopt_ids(journal.ids() or ())
            merge = merged(journal, source, not overwrite, keeps_failures=not how.update)
            if not overwrite:
                roots = _merged_roots(sink, merge, roots, has_absent=merge.source is not source)
            return _carry_over(sink, merge, recipe, roots, keeps_failures=not how.update)
        if how.retry or not overwrite:
            raise InputError(
                f"The model or the options have changed since {target.path} was made"
                f"{_or_results(sink)}, so its rows cannot be kept. Run it as it was, or give "
                f"--overwrite{' without --retry-failed' * how.retry}."
            )
    if journal.is_unfinished and is_same_job:
        if header["version"] > 1 and header["inputs"] == source.fingerprint:
            with target.writing():
                journal.trim()
            return source
        numbers = source.numbers_in_format_1(header["inputs"]) if header["version"] == 1 else None
        if numbers is not None:
            origins = np.where(np.append(journal.state, MISSING)[numbers] == DONE, numbers, -1)
            return _carry_over(sink, Merge(source, origins), recipe, roots)
    if (how.retry or how.update) and target.path.exists() and not overwrite:
        lack = f"{target.path} has no failed rows to retry, or {target.journal} was removed."
        if how.update:
            lack = (
                f"Neither {target.journal} nor the cache says what {target.path} was made from, "
                "so its rows cannot be kept."
            )
        if not journal.is_unfinished:
            raise InputError(f"{lack} To run every row again, give --overwrite.")
    changed = "the inputs have" if is_same_job else "the model or the options have"
    why = f"{changed} changed since{_or_results(sink)}"
    sink.restart(
        source.count, overwrite, why, recipe=recipe, inputs=source.fingerprint, roots=roots
    )
    if how.update:  # If this run is interrupted, the next may have more inputs.
        stamps = source.stamps()
        with target.writing():
            journal.keep_stamps(stamps, source.ids())
    return source


def _id_roots(paths: Sequence[Path]) -> list[str]:
    """The folders and archives within which ids are paths."""
    starts = (split_pattern(path)[0] for path in paths)
    roots = (x if x.is_dir() or is_archive(x) else x.parent for x in starts)
    return sorted(set(map(os.path.realpath, roots)))


def _merged_roots(
    sink: FileSink, merge: Merge, roots: Sequence[str], has_absent: bool
) -> Sequence[str]:
    """A file of another folder that has a saved row's id is no new version of that row."""
    known: Sequence[str] = sink.journal.header.get("roots", roots)
    if all(any(Path(root).is_relative_to(own) for own in known) for root in roots):
        return known
    changed = {
        id
        for id, origin in zip(merge.source.ids() or (), merge.origins, strict=False)
        if origin < 0
    }
    for id, state in zip(sink.journal.ids() or (), sink.journal.state, strict=False):
        if state == DONE and id in changed:
            raise InputError(
                f"{sink.target.path} has a row {id!r} from another folder, which this one's would "
                "replace. Write another output, or run the folder that holds both with --overwrite."
            )
    return [] if has_absent else roots  # Rows of several folders, or one that was moved.


def _or_results(sink: FileSink) -> str:
    is_old = sink.journal.header.get("version") == 1
    return " (or this release has corrected such results; see the changelog)" if is_old else ""


def _carry_over(
    sink: FileSink, merge: Merge, recipe: str, roots: Sequence[str], keeps_failures: bool = True
) -> Source:
    """Rewrites the journal with the saved rows under the numbers that they now have."""
    old, source, origins = sink.journal, merge.source, merge.origins
    if old.header["version"] == 1:
        origins = np.where(source.changed_since_format_1(origins >= 0), -1, origins)
    current = _Renumbering(origins)
    stale = (
        None if merge.earlier is None else _Renumbering(np.where(origins < 0, merge.earlier, -1))
    )
    with sink.rewriting(source.count, recipe=recipe, inputs=source.fingerprint, roots=roots) as new:
        if old.count(DONE) and (stale or (origins >= 0).any()):
            new.keep_precisions(old.precisions)
        was_of_photos = old.header["recipe"] != recipe
        for batch in map(as_frames, old.in_order()) if was_of_photos else old.in_order():
            results = Batch(batch.rows, batch.columns)
            new.append(current.of(batch if keeps_failures else results))
            if stale:
                new.append_stale(stale.of(results))
        if merge.stamps is not None:
            new.keep_stamps(merge.stamps, source.ids(), source.kept)
    return source


class _Renumbering:
    """`origins` has for each new row the number of the old row that it takes, or -1."""

    def __init__(self, origins: Array) -> None:
        self._rows = np.argsort(origins, kind="stable")
        self._origins = origins[self._rows]

    def of(self, batch: Batch) -> Batch:
        span = [batch.rows[0], batch.rows[-1] + 1] if len(batch) else [0, 0]
        first, last = np.searchsorted(self._origins, span)
        found = first + np.flatnonzero(np.isin(self._origins[first:last], batch.rows))
        kept = batch.only(np.searchsorted(batch.rows, self._origins[found]))
        failures = {
            int(row): why
            for old, why in batch.failures.items()
            for row in self._rows[slice(*np.searchsorted(self._origins, [old, old + 1]))]
        }
        return Batch(self._rows[found], kept.columns, failures)
