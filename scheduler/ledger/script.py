"""Calls the ledger's Lua script, and names its keys. Each is under the pool's prefix.

pool                 hash    version, serial, rows, the ledger's own times, and a revision that
                             changes with the slots and the queues
refused              hash    worker -> the wire version for which it was turned away
slots                zset    slot -> when it counts as dead
absent               zset    a slot that was lost or taken out -> since when
slot:S               hash    record, joined, vitals, queues, tasks, doubts, draining, fetched
slot:S:tasks         hash    ticket -> the task that the slot holds under it
slot:S:recent        list    its last tasks: start, end, job, rows, seconds of computing
priorities           zset    priority -> when a task of it was last sent
queues               zset    capability -> when a job last needed it
queue:Q, queue:Q#1   list    Celery's own, one for each level. A slot's id names a queue too.
queue:Q:line         zset    'job stage' that has tasks to send -> its priority and turn
queue:Q:sent         zset    a message that no slot has claimed -> when it was sent
queue:Q:window       hash    its size, and for each priority the messages sent and delivered
queue:Q:running      zset    a task that one slot holds -> when that expects to finish it
queue:Q:subscribers  set     slots
queue:Q:bell         list    one item, when there may be something to send
jobs                 zset    job -> when it expires
job:J                hash    state, counts, spec, needs, each stage's queue, reserved room
job:J:tasks          hash    unfinished task -> a `Task` in msgpack, and who holds it
job:J:ready:N        list    tasks of stage N that are yet to be sent
job:J:queued         hash    stage -> its tasks that no slot holds
job:J:tally          hash    'worker backends' -> tasks
job:J:failures       list    the first rows that failed
job:J:names          hash    such a row -> its id, as a run's client gave it
job:J:blobs          hash    blob -> how many tasks or results refer to it
job:J:blob:B         list    a batch, in pieces of msgpack; or the form, or the rows' ids
job:J:results        stream  the blobs of finished batches, and traces
job:J:models         set     the hashes of its stages' graphs
model:H              list    a graph and its weights, in pieces of msgpack
model:H:jobs         set     the jobs that need it
upload               list    pieces on their way in, only within one call

`upgrade.py` has the keys that only earlier releases write.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, TypeAlias

import msgpack

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Argument, Command, Link, ScriptMissing

_SCRIPT = "\n".join(
    (resources.files(__package__) / "lua" / f"{part}.lua").read_text(encoding="utf-8")
    for part in ("state", "clock", "queues", "jobs", "slots", "main")
)
_SCRIPT_HASH = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_LONGEST_TEXT = 500
_SMALL_UPLOAD_BYTES = 2**14
"""Up to this, a copy through the script costs less than a transaction around it."""

Guard: TypeAlias = tuple[Argument | None, Command]
"""A reply, and the command that must still give it."""


def key(link: Link | Trip, *parts: str) -> str:
    return (link.link if isinstance(link, Trip) else link).address.prefix + ":".join(parts)


def storable(text: str) -> str:
    """Text that is kept to be shown: short, and valid Unicode, as a file's name need not be."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


@dataclass
class _ScriptRun:
    """Requests that one run of the script serves, at one moment."""

    upload: Sequence[wire.Piece] = ()
    volatile: bool = False
    urgent: bool = False
    requests: list[Sequence[Any]] = field(default_factory=list)

    @property
    def uploads_apart(self) -> bool:
        is_small = sum(map(len, self.upload)) <= _SMALL_UPLOAD_BYTES
        return not (is_small or self.volatile or self.urgent)

    def commands(self, link: Link) -> list[Command]:
        """The second of three is the script's, if there is more than one."""
        names = {request[0] for request in self.requests} - {"read"}
        access = "query" if not names else "routine" if names <= {"beat", "reap"} else "change"
        # The script's msgpack has no type for bytes, and its numbers are doubles.
        packed = msgpack.packb(
            self.requests, default=str, use_bin_type=False, unicode_errors="surrogateescape"
        )
        head = "EVALSHA", _SCRIPT_HASH, 0, link.address.prefix, wire.VERSION, access, packed
        script, upload = (*head, int(self.volatile), int(self.urgent)), key(link, "upload")
        if self.uploads_apart:
            return [("RPUSH", upload, *self.upload), script, ("DEL", upload)]
        return [(*script, *self.upload)]


class Trip:
    """Commands, and calls of the ledger, that go to Redis in one round trip and run in order.

    Those of an `atomic` trip all run or none does, and a full Redis refuses them all. Calls that
    follow each other share a run of the script, since starting it costs more than most calls.
    """

    def __init__(self, link: Link, atomic: bool = False) -> None:
        self.link, self._atomic = link, atomic
        self._parts: list[Command | _ScriptRun] = []

    def command(self, *words: Argument | wire.Piece) -> None:
        self._parts.append(words)

    def call(
        self,
        *request: Any,
        upload: Sequence[wire.Piece] = (),
        volatile: bool = False,
        urgent: bool = False,
    ) -> None:
        """An operation of the ledger and its arguments. It may keep the pieces in `upload`.

        Pieces that are `volatile` never reach Redis's append-only file. `urgent` ones are taken
        even at `maxmemory`. Only a script can write like that, and it costs a copy.
        """
        run = self._parts[-1] if self._parts else None
        if upload or not isinstance(run, _ScriptRun):
            self._parts.append(run := _ScriptRun(upload, volatile, urgent))
            self._atomic |= run.uploads_apart
        run.requests.append(request)

    def send(self, before_run: Callable[[], object] | None = None) -> list[Any]:
        """The reply to each. An atomic trip travels at once, but waits for `before_run` to run."""
        commands: list[Command] = []
        places = []
        for part in self._parts:
            some = part.commands(self.link) if isinstance(part, _ScriptRun) else [part]
            places.append(len(commands) + len(some) // 2)
            commands += some
        if self._atomic:
            commands = [("MULTI",), *commands, ("EXEC",)]
        try:
            replies = self.link.exchange(commands, before_run)
        except ScriptMissing:
            replies = self.link.exchange([("SCRIPT", "LOAD", _SCRIPT), *commands])[1:]
        replies = replies[-1] if self._atomic else replies
        return [
            reply
            for part, place in zip(self._parts, places, strict=True)
            for reply in (replies[place] if isinstance(part, _ScriptRun) else [replies[place]])
        ]


def call(link: Link | Trip, *request: Any, **pieces: Any) -> Any:
    """`Trip.call`, which over a link is sent at once and gives its reply."""
    trip = link if isinstance(link, Trip) else Trip(link)
    trip.call(*request, **pieces)
    return None if trip is link else trip.send()[0]


def read(link: Link | Trip, *commands: Command) -> Any:
    """The ledger's time and each command's plain reply, all at one moment."""
    return call(link, "read", commands)


def apply(
    link: Link | Trip, *commands: Command, only_if: Sequence[Guard] = (), **pieces: Any
) -> bool:
    """Runs all the commands or none, even when Redis is full. False if a guard stopped them.

    Those with names in lower case are the script's own operations.
    """
    guards = [("" if reply is None else reply, *command) for reply, command in only_if]
    return bool(call(link, "apply", guards, commands, **pieces))


def pairs(flat: Sequence[bytes]) -> dict[str, str]:
    """The plain reply for a hash, or for a sorted set with its scores."""
    words = [word.decode(errors="replace") for word in flat]
    return dict(zip(words[::2], words[1::2], strict=True))
