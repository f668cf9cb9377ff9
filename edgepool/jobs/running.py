"""Takes a job from an engine to its output file."""

import contextlib
import os
from typing import Any

from edgepool.jobs.engine import Engine
from edgepool.jobs.progress import Progress
from edgepool.jobs.results import check_whole, keep
from edgepool.jobs.work import Work
from edgepool.outputs.journal import DONE, FAILED, MISSING
from edgepool.outputs.resuming import saved_rows
from edgepool.outputs.target import Target


def run_to_file(
    engine: Engine, work: Work, target: Target, overwrite: bool, retry: bool
) -> dict[str, Any]:
    """Gives the job's summary."""
    with saved_rows(target, work, overwrite, retry) as journal:
        resumed, saved = journal.count(DONE), work.source.count - journal.count(MISSING)
        skip = journal.state != MISSING if saved else None
        run = engine.start(work, skip, os.path.abspath(target.path))
        progress = Progress(work.source.count, saved)
        with progress, contextlib.closing(run.batches()) as batches:
            for batch in batches:
                progress.advance(keep(work.form.visible(batch), journal, target))
        check_whole(journal)
        if (failed := journal.count(FAILED)) and journal.stamps is None:
            stamps = work.source.stamps()
            with target.writing():
                journal.keep_stamps(stamps)
        target.publish(journal, work.form, work.source.ids)
        if failed:
            with target.writing():
                journal.mark_published()
    counts = {"rows": work.source.count, "failed": failed, "resumed": resumed}
    notes = {"skipped": 0, "truncated": 0, **work.source.notes}
    return {**run.summary(), "state": "done", **counts, **notes}
