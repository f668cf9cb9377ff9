"""A client's dealings with the ledger. Each function packs its work into one round trip."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from edgepool.ops import wire
from edgepool.ops.immutable import immutable
from edgepool.scheduler.broker.link import Argument, Command, Link, info_fields
from edgepool.scheduler.errors import JobGone
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.script import Trip, apply, call, key, read
from edgepool.scheduler.ledger.status import (
    Status,
    ask_for_fleet,
    ask_for_status,
    fleet_from,
    status_from,
)
from edgepool.scheduler.ledger.store import JobSpec
from edgepool.scheduler.planning.fleet import Fleet, Needs

Turn: TypeAlias = Callable[[], object] | None
"""Returns once the trip before this one has run. The data travels meanwhile."""
Packed: TypeAlias = tuple[int, Sequence[wire.Piece]]
"""A batch's count of rows, and its pieces."""
_LISTED_RESULTS = 256
_LISTED_BYTES = 2**16


class PoolState(NamedTuple):
    """`free_bytes` is what Redis may still take."""

    fleet: Fleet
    free_bytes: float
    is_persistent: bool


def read_pool(link: Link) -> PoolState:
    trip = Trip(link)
    _ask_for_pool(trip)
    return _pool_from(*trip.send())


def send_in_vain(link: Link, nbytes: int) -> None:
    """Sends bytes that Redis neither keeps nor sends back, to time the link."""
    link.command("EXISTS", key(link, "?" * nbytes))


def _ask_for_pool(trip: Trip) -> None:
    ask_for_fleet(trip)
    trip.command("INFO", "memory", "persistence")


def _pool_from(fleet: Sequence[Any], reply: bytes) -> PoolState:
    info = info_fields(reply)
    free = (int(info["maxmemory"]) or int(info["total_system_memory"])) - int(info["used_memory"])
    return PoolState(fleet_from(fleet), float(max(free, 0)), info["aof_enabled"] == "1")


@immutable
class Opening:
    """`room` is the bytes to set aside for each row, and how many of those the row takes as sent.

    A job that `is_warm` holds its models for some minutes after it has been collected. The job that
    it `replaces` is forgotten once this one holds them.
    """

    name: str
    rows: int
    priority: int
    needs: Needs
    notes: Mapping[str, Any]
    spec: JobSpec
    room: tuple[int, int] | None
    is_warm: bool
    replaces: str | None


def open_job(link: Link, job: str, opening: Opening, fleet: Fleet) -> tuple[set[str], int]:
    """Replaces any job of this id.

    Gives the models that the pool lacks, and the bytes that other jobs have set aside.
    """
    trip, models = Trip(link), [stage.model for stage in opening.spec.stages]
    fields: dict[str, Argument] = {
        "name": opening.name.encode(errors="replace"),
        "count": opening.rows,
        "priority": str(opening.priority),
        "stages": len(models),
        "notes": json.dumps(opening.notes),
        "spec": wire.pack(opening.spec),
    }
    if opening.is_warm:
        fields["warm"] = 1
    if opening.room:
        row_bytes, sent_bytes = opening.room
        fields |= {"room": row_bytes, "growth": max(row_bytes - sent_bytes, 0)}
    trip.call("open", job, *itertools.chain(*fields.items()))
    holding: list[Command] = [("SADD", key(link, "job", job, "models"), *models)]
    apply(trip, *holding, *(("SADD", key(link, "model", x, "jobs"), job) for x in models))
    if opening.replaces not in (None, job):
        trip.call("forget", str(opening.replaces))
    jobs.set_routes(trip, job, opening.needs, fleet)
    read(trip, *(("EXISTS", key(link, "model", model)) for model in models))
    _, *are_stored = trip.send()[-1]
    missing = {model for model, is_stored in zip(models, are_stored, strict=True) if not is_stored}
    return missing, jobs.reserved_by_others(link, job) if opening.room else 0


def has_model(link: Link, model: str) -> bool:
    return bool(link.command("EXISTS", key(link, "model", model)))


def add_to_model(
    link: Link, job: str, model: str, pieces: Sequence[wire.Piece], part: slice, turn: Turn
) -> None:
    """Sends a part of a graph's pieces. The parts must run in order, and each once."""
    trip, is_last = Trip(link, atomic=True), part.stop >= len(pieces)
    upload, stored = key(link, "job", job, "upload"), key(link, "model", model)
    trip.command("RPUSH", upload, *pieces[part])
    has_ended = 0, ("HEXISTS", key(link, "job", job), "spec")
    apply(trip, ("DEL", upload), only_if=[has_ended])
    apply(trip, ("RENAME", upload, stored), only_if=[(len(pieces), ("LLEN", upload))])
    if is_last:
        apply(trip, ("DEL", upload))
    trip.call("heard_from_client", job)
    read(trip, ("EXISTS", stored))
    _, is_gone, *_, (_, is_stored) = trip.send(turn)
    if is_gone or (is_last and not is_stored):
        raise JobGone(f"The pool lost the job {job} while its model was on the way.")


def attach(
    link: Link, job: str, form: Sequence[wire.Piece], ids: Sequence[str | int] | None
) -> None:
    trip = Trip(link)
    jobs.attach(trip, job, jobs.FORM_BLOB, form)
    if ids:
        jobs.attach_ids(trip, job, ids)
    trip.send()


def add_batches(
    link: Link,
    job: str,
    first: int,
    batches: Sequence[Packed],
    volatile: bool,
    seals: bool = False,
    keep_seconds: int | None = None,
    turn: Turn = None,
) -> None:
    """A job's batches are numbered from 1, and must run in order. A repeat adds nothing.

    A gap means that Redis came back from an older state, so the job is forgotten.
    """
    trip, own, last = Trip(link, atomic=True), key(link, "job", job), first + len(batches) - 1
    for number, (rows, pieces) in enumerate(batches, first):
        adding = ("HSET", own, "added", number), ("task_from_upload", job, 0, rows)
        guards = jobs.while_running(link, job), jobs.after_batches(link, job, number - 1)
        apply(trip, *adding, only_if=guards, upload=pieces, volatile=volatile)
    trip.call("heard_from_client", job)
    if seals:
        jobs.seal(trip, job, keep_seconds, only_if=[jobs.after_batches(link, job, last)])
    read(trip, ("HMGET", own, "state", "added"))
    _, (state, added) = trip.send(turn)[-1]
    if state and int(added or 0) >= last:
        return
    if state == b"running":
        jobs.forget(link, job)
    raise JobGone(f"The pool lost the job {job} while its rows were on the way.")


def keep_alive(link: Link, job: str) -> None:
    call(link, "heard_from_client", job)


class Result(NamedTuple):
    """An entry among a job's results: a batch's blob, or a worker, a slot and a task's spans.

    A small batch comes with its entry, as one `piece`.
    """

    id: bytes
    blob: str | None = None
    piece: bytes = b""
    trace: Any = None


def next_results(
    link: Link, job: str, after: bytes, wait: float, saved: Sequence[Result]
) -> list[Result]:
    """Deletes the `saved` entries, and gives those `after` an id, waiting a while for the first."""
    trip, results = Trip(link), _results(link, job)
    if saved:
        _acknowledge(trip, job, saved)
    if wait:
        trip.command("XREAD", "COUNT", 1, "BLOCK", round(wait * 1000), "STREAMS", results, after)
    read(trip, ("results", job, after, _LISTED_RESULTS, _LISTED_BYTES))
    _, entries = trip.send()[-1]
    return [
        Result(id, x.decode(), piece) if kind == b"blob" else Result(id, trace=wire.unpack(x))
        for id, (kind, x), piece in entries
    ]


def _acknowledge(trip: Trip, job: str, saved: Sequence[Result]) -> None:
    """Deletes results that the client has saved, and shows that it is alive."""
    own = key(trip, "job", job)
    commands: list[Command] = [("heard_from_client", job)]
    for start in range(0, len(saved), _LISTED_RESULTS):  # Lua passes only so many arguments.
        some = saved[start : start + _LISTED_RESULTS]
        commands.append(("XDEL", _results(trip.link, job), *(result.id for result in some)))
        if blobs := [result.blob for result in some if result.blob]:
            commands.append(("HDEL", f"{own}:blobs", *blobs))
            commands.append(("DEL", *(f"{own}:blob:{blob}" for blob in blobs)))
    apply(trip, *commands)


def read_blobs(link: Link, job: str, names: Sequence[str]) -> list[list[bytes]]:
    """The pieces of each. One that has been deleted has none."""
    return link.exchange([("LRANGE", key(link, "job", job, "blob", x), 0, -1) for x in names])


def read_form(link: Link, job: str) -> tuple[Status, list[bytes]]:
    trip = Trip(link)
    ask_for_status(trip, job)
    trip.command("LRANGE", key(link, "job", job, "blob", jobs.FORM_BLOB), 0, -1)
    status, pieces = trip.send()
    return status_from(link, job, status), pieces


class Look(NamedTuple):
    """`is_drained` says that the client had been given every result that the job then had."""

    status: Status
    pool: PoolState
    is_drained: bool


def look(link: Link, job: str, after: bytes, saved: Sequence[Result] | None) -> Look:
    """A run's client names the entries that it has `saved`, and so shows that it is alive.

    It also removes expired jobs, as any live slot's heartbeat would.
    """
    trip = Trip(link)
    if saved is not None:
        _acknowledge(trip, job, saved)
        trip.call("reap")
    ask_for_status(trip, job)
    trip.command("XREAD", "COUNT", 1, "STREAMS", _results(link, job), after)
    _ask_for_pool(trip)
    *_, status, more, fleet, info = trip.send()
    return Look(status_from(link, job, status), _pool_from(fleet, info), not more)


def close_job(link: Link, job: str) -> Status:
    """Lets the pool delete the results, and gives the job's last state."""
    trip = Trip(link)
    jobs.mark_collected(trip, job)
    ask_for_status(trip, job)
    return status_from(link, job, trip.send()[-1])


def _results(link: Link, job: str) -> str:
    return key(link, "job", job, "results")
