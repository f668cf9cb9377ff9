"""The source files that shape a kernel, whose digest is part of its key in the cache.

Parsing their imports would slow every start. But an import of any form spells out its module's
name, so a file counts as using each module that it names. That can only find too many.
"""

import functools
import hashlib
from pathlib import Path

_OPS = Path(__file__).parents[2]
_USED_BY_ALL = ("neon/jit/*.py", "neon/kernels/__init__.py", "neon/machine.py")
_USED_BY_NAME = (
    "neon/kernels/*.py",
    "neon/microkernels.py",
    "compiler/formulas.py",
    "compiler/winograd.py",
)


@functools.cache
def source_digest(module: str) -> bytes:
    """Covers a module of `kernels/`, all that it imports, and the compiler."""
    unused = _read(_USED_BY_NAME).copy()
    used = [unused.pop(("kernels", module))]
    for source in used:  # The list grows as it is read.
        used += [unused.pop(name) for name in list(unused) if name[1].encode() in source]
    return hashlib.sha256(b"\0".join([*used, *_read(_USED_BY_ALL).values()])).digest()


@functools.cache
def _read(patterns: tuple[str, ...]) -> dict[tuple[str, str], bytes]:
    """Each file's content, by the names of its folder and its module."""
    paths = [path for pattern in patterns for path in sorted(_OPS.glob(pattern))]
    return {(path.parent.name, path.stem): path.read_bytes() for path in paths}
