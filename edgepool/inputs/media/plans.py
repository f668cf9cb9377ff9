"""Remembers how files were cut, so that an update need not read those that it has seen."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import av

from edgepool.inputs.listing import Found
from edgepool.ops import wire
from edgepool.ops.cache import read_entry, write_entry

_FORMAT = 5
"""Goes up whenever a file would be cut in another way."""

_NAME_DIGITS = 3
"""Plans share 4,096 entries, since a folder may have more clips than the cache has entries."""


def remembered(file: Found, cutter: object, plan: Callable[[], bytes]) -> bytes:
    """A plan that raises is not kept."""
    facts = _FORMAT, av.__version__, cutter, os.path.abspath(file.path), file.version, file.inode
    key = hashlib.sha256(ascii(facts).encode()).hexdigest()
    name = Path("plans", key[:_NAME_DIGITS])
    plans: dict[str, bytes] = dict(wire.unpack(entry)) if (entry := read_entry(name)) else {}
    if key not in plans:
        plans[key] = plan()
        write_entry(name, wire.pack(plans))
    return plans[key]
