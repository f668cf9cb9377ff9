"""Where binaries, tuning and verdicts lie in the cache."""

import functools
import hashlib
from pathlib import Path
from typing import Literal

_OPS = Path(__file__).parents[2]
_SHAPING = ("opencl/**/*.py", "opencl/**/*.cl", "compiler/**/*.py")


def entry_name(kind: Literal["binaries", "tuning", "verdicts"], identity: str, key: str) -> Path:
    """`identity` names the device and its driver, which have a folder to themselves."""
    device, entry = (hashlib.sha256(text.encode()).hexdigest()[:32] for text in (identity, key))
    return Path("opencl", device, kind, entry)


@functools.cache
def code_digest() -> str:
    """Covers every file that shapes a kernel, its arguments, or the result expected of it."""
    paths = [path for pattern in _SHAPING for path in sorted(_OPS.glob(pattern))]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
