"""A connection to a pool's Redis, whose failures say what to do about them."""

import logging
import math
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import hiredis
import redis
from redis.backoff import ConstantBackoff, NoBackoff
from redis.retry import Retry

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
_MOST_CONNECTIONS = 2**10
"""Each of the jobs that threads run at once may use 18."""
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
        self._redis = redis.Redis(
            address.host,
            address.port,
            address.database,
            username=address.user,
            password=address.password,
            ssl=address.tls,
            socket_timeout=timeout,
            socket_connect_timeout=min(timeout, 3),
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=_MOST_CONNECTIONS,
            **address.tls_options,
        )

    def close(self) -> None:
        self._redis.close()

    def retire(self) -> None:
        """Makes later commands fail at once, because the private pool has been closed."""
        self._is_retired = True

    def command(self, name: str, *words: Argument | wire.Piece) -> Any:
        return self.exchange([(name, *words)])[0]

    def exchange(
        self, commands: Sequence[Command], before_last: Callable[[], object] | None = None
    ) -> list[Any]:
        """The replies to commands that go in one round trip. It raises the first error among them.

        The last command is held back until `before_last` has returned.
        """
        with self.client() as client:
            connection: Any = client.connection_pool.get_connection()
            try:
                start = time.perf_counter()
                if before_last:
                    _write(connection, commands[:-1])
                    before_last()
                _write(connection, commands[-1:] if before_last else commands)
                replies = [_reply(client, connection, command[0]) for command in commands]
                self.round_trip = min(self.round_trip, time.perf_counter() - start)
            except BaseException:
                connection.disconnect()  # Replies may still come, and a transaction may be open.
                raise
            finally:
                client.connection_pool.release(connection)
            executed = replies[-1] if commands[-1][0] == "EXEC" else None
            for reply in (*replies, *(executed if isinstance(executed, list) else ())):
                if isinstance(reply, redis.RedisError):
                    raise reply
            return replies

    @contextmanager
    def client(self) -> Iterator[redis.Redis]:
        """redis-py's own client, for a block whose errors become edgepool's."""
        if self._is_retired:
            raise Denied("The private pool is closed. Collect results inside its `with` block.")
        try:
            yield self._redis
        except redis.RedisError as error:
            raise self._explanation(error) from None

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
    words = [tuple(encoded(command)) for command in commands]
    if any(isinstance(word, memoryview | bytearray) for command in words for word in command):
        packed = [memoryview(part) for part in connection.pack_commands(words)]  # It copies none.
    else:
        packed = [memoryview(b"".join(map(hiredis.pack_command, words)))]
    if sum(map(len, packed)) > _UNSENT_BYTES:
        connection._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    connection.send_packed_command(
        [x[at : at + _WRITE_BYTES] for x in packed for at in range(0, len(x), _WRITE_BYTES)]
    )


def _reply(client: Any, connection: Any, name: object) -> Any:
    try:
        return client.parse_response(connection, name)
    except redis.ResponseError as error:
        return error


def encoded(words: Iterable[Argument | wire.Piece]) -> list[Any]:
    """A name need not be valid Unicode, and an old redis-py sends only text that is."""
    return [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in words]


def patiently(
    action: Callable[[], T],
    seconds: float = PATIENCE_SECONDS,
    errors: type[Unavailable] = Unavailable,
    warns: bool = True,
) -> T:
    """Repeats an action for as long as Redis is away or full, up to a limit."""
    deadline = None

    def failed(error: Exception) -> None:
        nonlocal deadline
        if deadline is None:
            deadline = time.monotonic() + seconds
            if warns:
                log.warning("%s Trying again for %d s.", error, seconds)
        if time.monotonic() >= deadline:
            raise error

    return Retry(ConstantBackoff(_PAUSE_SECONDS), -1, (errors,)).call_with_retry(action, failed)
