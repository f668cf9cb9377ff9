"""Where binaries, tuning and verdicts lie in the cache."""

import hashlib
from pathlib import Path
from typing import Literal


def entry_name(kind: Literal["binaries", "tuning", "selftest"], identity: str, key: str) -> Path:
    """`identity` names the device and its driver, which have a folder to themselves."""
    device, entry = (hashlib.sha256(text.encode()).hexdigest()[:32] for text in (identity, key))
    return Path("opencl", device, kind, entry)
