"""The libraries that only some jobs need."""

import contextlib
from collections.abc import Iterator

from edgepool.ops.errors import InputError


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the import of an optional library."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the library {error.name}. In the checkout: pip install '.[{extra}]'"
        ) from None
