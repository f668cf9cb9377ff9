"""Calls the ledger's Lua script, and names its keys. `lua/state.lua` lists them."""

import hashlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Argument, Command, Link, ScriptMissing

_SCRIPT = "\n".join(
    (resources.files(__package__) / "lua" / f"{part}.lua").read_text(encoding="utf-8")
    for part in ("state", "clock", "tasks", "jobs", "absences", "slots", "main")
)
_SCRIPT_HASH = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_LONGEST_TEXT = 500


def key(link: Link, *parts: str) -> str:
    return link.address.prefix + ":".join(parts)


def storable(text: str) -> str:
    """Text that is kept to be shown: short, and valid Unicode, as a file's name need not be."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


class Trip:
    """Commands, and calls of the ledger, that go to Redis in one round trip and run in order.

    Those of an `atomic` trip all run or none does, and a full Redis refuses them all.
    """

    def __init__(self, link: Link, atomic: bool = False) -> None:
        self.link, self._atomic = link, atomic
        self._commands: list[Command] = []
        self._wanted: list[int] = []

    def command(self, *words: Argument | wire.Piece) -> None:
        self._wanted.append(len(self._commands))
        self._commands.append(words)

    def call(
        self,
        operation: str,
        *arguments: Argument,
        upload: Sequence[wire.Piece] = (),
        volatile: bool = False,
        urgent: bool = False,
    ) -> None:
        """An operation of the ledger, which may keep the pieces in `upload`.

        Pieces that are `volatile` never reach Redis's append-only file. `urgent` ones are taken
        even at `maxmemory`. Only a script can write like that, and it costs a copy.
        """
        inline, upload = (upload, ()) if volatile or urgent else ((), upload)
        head = "EVALSHA", _SCRIPT_HASH, 0, self.link.address.prefix, wire.VERSION, operation
        if upload:
            self._atomic = True
            self._commands.append(("RPUSH", key(self.link, "upload"), *upload))
        self.command(*head, int(volatile), int(urgent), len(inline), *inline, *arguments)
        if upload:
            self._commands.append(("DEL", key(self.link, "upload")))

    def send(self, before_run: Callable[[], object] | None = None) -> list[Any]:
        """The reply to each. An atomic trip travels at once, but waits for `before_run` to run."""
        commands = [("MULTI",), *self._commands, ("EXEC",)] if self._atomic else self._commands
        try:
            replies = self.link.exchange(commands, before_run)
        except ScriptMissing:
            replies = self.link.exchange([("SCRIPT", "LOAD", _SCRIPT), *commands])[1:]
        return [(replies[-1] if self._atomic else replies)[place] for place in self._wanted]


def call(link: Link | Trip, operation: str, *arguments: Argument, **pieces: Any) -> Any:
    """`Trip.call`, which over a link is sent at once and gives its reply."""
    trip = link if isinstance(link, Trip) else Trip(link)
    trip.call(operation, *arguments, **pieces)
    return None if trip is link else trip.send()[0]
