"""The ledger's operations on a job, as a client calls them. `lua/jobs.lua` says what each does."""

import json
from collections.abc import Mapping, Sequence

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.planning.fleet import Needs

FORM_BLOB = "form"
"""Holds the form of a submitted job's results, and its ids."""


def open_job(
    link: Link,
    job: str,
    name: str,
    rows: int,
    priority: int,
    needs: Needs,
    notes: Mapping[str, int],
) -> None:
    """Replaces any job of this id."""
    described = needs.to_json(), json.dumps(notes)
    counts = rows, priority, len(needs.stages)
    link.call("open", job, name.encode(errors="replace"), *counts, *described)


def describe(link: Link, job: str, spec: bytes) -> None:
    link.call("describe", job, spec)


def attach_form(link: Link, job: str, pieces: Sequence[wire.Piece]) -> None:
    link.call("attach", job, FORM_BLOB, upload=pieces)


def add_batch(
    link: Link, job: str, number: int, rows: int, pieces: Sequence[wire.Piece], volatile: bool
) -> bool:
    """Batches are numbered from 1. False if the job has stopped or is gone."""
    return bool(link.call("add", job, number, rows, upload=pieces, volatile=volatile))


def seal(link: Link, job: str, keep_seconds: int | None = None) -> int:
    """Says that no more rows will come. Returns how many batches the job has had."""
    return int(link.call("seal", job, *filter(None, [keep_seconds])))


def acknowledge(link: Link, job: str, *results: bytes) -> None:
    """Deletes results that the client has saved, and tells the ledger that the client is alive."""
    link.call("acknowledge", job, *results)


def mark_collected(link: Link, job: str) -> None:
    link.call("collected", job)


def cancel(link: Link, job: str) -> None:
    link.call("cancel", job)


def forget(link: Link, job: str) -> None:
    link.call("forget", job)


def reap(link: Link) -> None:
    """Removes dead slots and expired jobs, as any live slot's heartbeat would."""
    link.call("reap")


def drain_worker(link: Link, name: str) -> bool:
    """False if no live worker has the name."""
    return bool(link.call("drain", name))
