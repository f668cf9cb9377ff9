"""Calls the ledger's Lua script, and names its keys. `lua/state.lua` lists them."""

import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

import redis

from edgepool.ops import wire
from edgepool.scheduler.broker.link import Argument, Link, encoded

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


def call(
    link: Link,
    operation: str,
    *arguments: Argument,
    upload: Sequence[wire.Piece] = (),
    volatile: bool = False,
    urgent: bool = False,
) -> Any:
    """Runs an operation of the ledger, which may keep the pieces in `upload`.

    Pieces that are `volatile` never reach Redis's append-only file. `urgent` ones are taken
    even at `maxmemory`. Only a script can write like that, and it costs a copy.
    """
    inline, upload = (upload, ()) if volatile or urgent else ((), upload)
    head = _SCRIPT_HASH, 0, link.address.prefix, wire.VERSION, operation
    words = encoded((*head, int(volatile), int(urgent), len(inline), *inline, *arguments))

    def evaluate(client: redis.Redis) -> Any:
        if not upload:
            return client.evalsha(*words)
        with client.pipeline() as transaction:
            transaction.rpush(key(link, "upload"), *upload)
            transaction.evalsha(*words)
            transaction.delete(key(link, "upload"))
            return transaction.execute()[1]

    with link.client() as client:
        try:
            return evaluate(client)
        except redis.exceptions.NoScriptError:
            client.script_load(_SCRIPT)
            return evaluate(client)
