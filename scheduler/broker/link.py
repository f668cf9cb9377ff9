"""A connection to a pool's Redis, whose failures say what to do about them."""

import contextlib
import functools
import logging
import math
import os
import re
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import hiredis
import redis

from edgepool.ops import wire
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.errors import Denied, PoolFull, RedisFault, Unavailable, Unreachable

T = TypeVar("T")
Argument: TypeAlias = str | bytes | int | float
Command: TypeAlias = Sequence[Argument | wire.Piece]
log = logging.getLogger("edgepool")
PATIENCE_SECONDS = 120
"""How long a client waits for a Redis that has gone away."""
_PAUSE_SECONDS = 0.1
_WRITE_BYTES = 2**16
"""The time limit is for each write of this size, so a transfer that moves does not run out."""
_UNSENT_BYTES = 2**17
"""The system buffers no more than this, so the wait for a reply starts near the transfer's end."""
_READ_BYTES = 2**18
_ACL_IN_SCRIPT = re.compile("ACL failure in script|The user executing the script")


class ScriptMissing(RedisFault):
    """Redis has not been given a script since it started."""


class Link:
    """Sends each command once. A caller that can wait for Redis wraps it in `patiently`.

    Threads may share it, and each then has a connection. `round_trip` is the quickest so far.
    """

    def __init__(self, address: Address, timeout: float = 10) -> None:
        self.address = address
        self.round_trip = math.inf
        self._is_retired = False
        self._new_connection = functools.partial(
            redis.SSLConnection if address.tls else redis.Connection,
            host=address.host,
            port=address.port,
            db=address.database,
            username=address.user,
            password=address.password,
            socket_timeout=timeout,
            socket_connect_timeout=min(timeout, 3),
            socket_read_size=_READ_BYTES,
            socket_keepalive=True,  # redis-py then sets any TCP option that is named below.
            socket_keepalive_options={socket.TCP_NOTSENT_LOWAT: _UNSENT_BYTES},
            protocol=2,
            **address.tls_options,
        )
        # redis-py's own pool and client would double the time of a small exchange.
        self._idle: list[Any] = []

    def close(self) -> None:
        """A connection that is in use is dropped when its exchange ends."""
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.disconnect()

    def retire(self) -> None:
        """Makes later commands fail at once, because the private pool has been closed."""
        self._is_retired = True

    def command(self, name: str, *words: Argument | wire.Piece) -> Any:
        return self.exchange([(name, *words)])[0]

    def info(self, *sections: str) -> dict[str, str]:
        return info_fields(self.command("INFO", *sections))

    def exchange(
        self, commands: Sequence[Command], before_last: Callable[[], object] | None = None
    ) -> list[Any]:
        """The plain replies to commands that go in one round trip, or the first error among them.

        The last command is held back until `before_last` has returned.
        """
        if self._is_retired:
            raise Denied("The private pool is closed. Collect results inside its `with` block.")
        idle, connection = self._idle, self._connection()
        try:
            connection.connect()
            start = time.perf_counter()
            if before_last:
                _write(connection, commands[:-1])
                before_last()
            _write(connection, commands[-1:] if before_last else commands)
            replies = [_reply(connection) for _ in commands]
        except BaseException as error:
            connection.disconnect()  # Replies may still come, and a transaction may be open.
            if isinstance(error, redis.RedisError):
                raise self._explanation(error) from None
            raise
        self.round_trip = min(self.round_trip, time.perf_counter() - start)
        idle.append(connection)
        executed = replies[-1] if commands[-1][0] == "EXEC" else None
        for reply in (*replies, *(executed if isinstance(executed, list) else ())):
            if isinstance(reply, redis.RedisError):
                raise self._explanation(reply)
        return replies

    def _connection(self) -> Any:
        """An idle one, unless Redis has closed it or it was inherited through a fork."""
        with contextlib.suppress(IndexError):
            while True:
                connection = self._idle.pop()
                with contextlib.suppress(redis.RedisError):
                    if connection.pid == os.getpid() and not connection.can_read():
                        return connection
                connection.disconnect()
        return self._new_connection()

    def _explanation(self, error: redis.RedisError) -> Exception:
        pool, text = f"The pool at {self.address}", str(error).rpartition("caused error: ")[2]
        if isinstance(error, redis.AuthenticationError):
            return Denied(f"{pool} refuses the password. Use the whole URL that its broker prints.")
        if "CERTIFICATE_VERIFY_FAILED" in text:
            cause = text.partition("verify failed: ")[2].partition(" (")[0]
            return Denied(
                f"{pool} shows a certificate that is not trusted ({cause}). Use the whole URL "
                "that its broker prints, or name your own authority with ?ssl_ca_certs=FILE."
            )
        if isinstance(error, redis.exceptions.NoScriptError):
            return ScriptMissing(f"{pool} keeps losing the ledger's script.")
        if "WIREVERSION" in text:
            return Denied(
                f"{pool} speaks wire version {text.split()[-1]}, and this edgepool speaks "
                f"{wire.VERSION}. Install the same release here as on the broker."
            )
        if isinstance(error, redis.exceptions.OutOfMemoryError) or "OOM command" in text:
            return PoolFull(
                f"{pool} is out of memory. Collect or cancel its jobs, or give Redis more."
            )
        if "MISCONF" in text:
            return PoolFull(f"{pool} cannot write to its disk. Free some space there.")
        lost = redis.ConnectionError, redis.TimeoutError, redis.InvalidResponse, redis.ReadOnlyError
        if isinstance(error, lost) or text.startswith("BUSY"):
            return Unreachable(
                f"Cannot reach the pool at {self.address}: {text.rpartition('. ')[2].rstrip('.')}. "
                "Check that `edgepool broker` runs there, and that this is the URL it printed."
            )
        if isinstance(error, redis.exceptions.NoPermissionError) or _ACL_IN_SCRIPT.search(text):
            return Denied(f"{pool} answers: {text}. Check its Redis user's ACL.")
        return RedisFault(f"{pool} failed with an error of its own: {text}.")


def _write(connection: Any, commands: Sequence[Command]) -> None:
    # A name need not be valid Unicode, and hiredis sends only text that is.
    words: list[Any] = [
        tuple([x.encode(errors="surrogateescape") if type(x) is str else x for x in command])
        for command in commands
    ]
    parts: list[Any]
    if sum(len(x) for command in words for x in command if type(x) is memoryview) > _WRITE_BYTES:
        parts = connection.pack_commands(words)  # This is slower, but copies no tensor.
    else:
        parts = [b"".join(map(hiredis.pack_command, words))]
    views = [memoryview(part) for part in parts]
    connection.send_packed_command(
        [x[at : at + _WRITE_BYTES] for x in views for at in range(0, len(x), _WRITE_BYTES)]
    )


def _reply(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as error:
        return error


def info_fields(reply: bytes) -> dict[str, str]:
    """Reads the reply to INFO."""
    return dict(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())


def patiently(
    action: Callable[[], T],
    seconds: float = PATIENCE_SECONDS,
    errors: type[Unavailable] = Unavailable,
    warns: bool = True,
) -> T:
    """Repeats an action for as long as Redis is away or full, up to a limit."""
    deadline = None
    while True:
        try:
            return action()
        except errors as error:
            if deadline is None:
                deadline = time.monotonic() + seconds
                if warns:
                    log.warning("%s Trying again for %d s.", error, seconds)
            if time.monotonic() >= deadline:
                raise
        time.sleep(_PAUSE_SECONDS)
