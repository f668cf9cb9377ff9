"""What can go wrong between a process and its pool."""

from edgepool.ops.errors import Error, Refused


class Unavailable(Refused):
    """Redis cannot do this now, and may later."""


class Unreachable(Unavailable):
    """Redis does not answer."""


class PoolFull(Unavailable):
    """Redis is out of memory or disk."""


class Denied(Refused):
    """The password, certificate, ACL or wire version is wrong. Trying again will not help."""


class RedisFault(Error):
    """Redis answered a command or the ledger's script with an unexpected error."""


POOL_FAULTS = Unavailable, Denied, RedisFault
"""The errors that `Link` makes of Redis's own."""


class NoWorker(Refused):
    """No live worker can run the job."""


class JobGone(Refused):
    """The pool does not have the job, or no longer has its results."""


class JobFailed(Error):
    """The job stopped before its last row."""


class JobTimeout(Error, TimeoutError):
    """The job is not done yet. It goes on, and may be waited for again."""


class RowsFailed(Error):
    """The job is done, but for the rows in `failures`, which has the reason for each."""

    def __init__(self, message: str, failures: dict[int, str] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}
